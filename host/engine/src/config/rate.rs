/// Reads bytes a second: `50MB`, `1.5GiB/s`, `800k` or a bare number.
pub fn parse_rate(text: &str) -> Result<u64, String> {
    let amount = text.trim().trim_end_matches("/s");
    let (number, unit) = amount.split_at(amount.find(char::is_alphabetic).unwrap_or(amount.len()));
    // `Mb` means bits to some and bytes to others, so only `MB`, `mb` and `M` are read.
    let bits = unit.ends_with('b') && unit.starts_with(char::is_uppercase);
    let unit = unit.to_ascii_lowercase();
    let factor: Option<u64> = match unit.strip_suffix('b').unwrap_or(&unit) {
        _ if bits => None,
        "" => Some(1),
        "k" => Some(1_000),
        "m" => Some(1_000_000),
        "g" => Some(1_000_000_000),
        "ki" => Some(1 << 10),
        "mi" => Some(1 << 20),
        "gi" => Some(1 << 30),
        _ => None,
    };
    factor
        .and_then(|factor| Some(number.trim().parse::<f64>().ok()? * factor as f64))
        .filter(|rate| *rate >= 1.0)
        .map(|rate| rate as u64)
        .ok_or_else(|| format!("`{text}` is not a rate in bytes a second, such as 500KB, 50MB or 1GiB"))
}

#[cfg(test)]
mod tests {
    use super::*;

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
