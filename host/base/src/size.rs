//! Sizes and rates, as people write and read them.

use bytesize::ByteSize;

/// Reads a size above zero: `64MiB`, `1.5 GB`, `800k` or a bare number.
pub fn parse_size(text: &str) -> Option<u64> {
    let ByteSize(bytes) = text.trim().parse().ok()?;
    (bytes > 0).then_some(bytes)
}

/// Reads bytes a second: a size, perhaps with `/s`.
pub fn parse_rate(text: &str) -> Result<u64, String> {
    let size = text.trim().trim_end_matches("/s");
    // `Mb` means bits to some and bytes to others, so only `MB`, `mb` and `M` are read.
    let may_be_bits = size.ends_with('b') && size.contains(char::is_uppercase);
    parse_size(size).filter(|_| !may_be_bits).ok_or_else(|| {
        format!("`{text}` is not a rate in bytes a second, such as 500KB, 50MB or 1GiB")
    })
}

/// Writes a limit exactly, so that a user can tell how far over it they are.
pub fn spell_size(bytes: u64) -> String {
    if bytes.is_multiple_of(1 << 20) {
        format!("{} MiB", bytes >> 20)
    } else {
        format!("{bytes} bytes")
    }
}

/// Writes an amount in a few digits, such as `1.5 KiB` or `10 GiB`.
pub fn round_size(bytes: u64) -> String {
    let decimals = usize::from(bytes > 0 && !bytes.is_multiple_of(1024u64.pow(bytes.ilog(1024))));
    format!("{:.decimals$}", bytesize::ByteSize(bytes).display().iec())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounded_sizes_are_short_at_every_scale() {
        let sizes = [0, 1023, 1536, 10 << 30, (500 << 20) + 1].map(round_size);
        assert_eq!(sizes, ["0 B", "1023 B", "1.5 KiB", "10 GiB", "500.0 MiB"]);
    }

    #[test]
    fn rate_is_read_as_people_write_it() {
        for text in ["1500000", "1.5M", "1.5MB", "1.5 mb", "1500kB/s"] {
            assert_eq!(parse_rate(text), Ok(1_500_000), "{text}");
        }
        assert_eq!(parse_rate("2MiB/s"), Ok(2 << 20));
    }

    #[test]
    fn rate_that_is_zero_or_in_bits_is_refused() {
        for text in ["", "0", "-5M", "fast", "inf", "10Mb", "10Mbit", "10Mbps"] {
            assert!(parse_rate(text).is_err(), "{text}");
        }
    }
}
