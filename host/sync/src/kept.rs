//! The rules for versions that give way to a newer one, the same on a disk and in a bucket.

use std::time::SystemTime;

use crate::RelativePath;

/// In the private folder: the versions that lost a path to another node's.
pub(crate) const CONFLICTS_FOLDER: &str = "conflicts";
/// In the private folder: what a flush found unfinished.
pub(crate) const INCOMPLETE_FOLDER: &str = "incomplete";
/// In the private folder: earlier versions of results, and what was in a source's way.
pub const REPLACED_FOLDER: &str = "replaced";
/// In the private folder: the record of each committed checkpoint, under that checkpoint's path.
pub const RECORDS_FOLDER: &str = "checkpoints";
pub const KEPT_FOLDERS: [&str; 4] = [
    REPLACED_FOLDER,
    CONFLICTS_FOLDER,
    INCOMPLETE_FOLDER,
    RECORDS_FOLDER,
];

/// How many versions of one path are kept besides the first.
const SLOTS: u32 = 4;
/// Leaves room for a suffix within a file name's 255 bytes.
const LONGEST_STEM: usize = 240;

/// A version that is in `.nodeferry/replaced/` already.
#[derive(Clone, Copy, Debug)]
pub struct KeptVersion {
    pub size: u64,
    pub kept_at: SystemTime,
}

/// The name under which to keep one more version of `name`, in place of any that has it now.
///
/// The first version stays for good. Of the later ones, the oldest goes, unless it is the largest or
/// the newest of about that size: so a crash loop pushes out neither the first crash's log nor the
/// last save that was complete.
pub fn kept_version_name<E>(
    name: &[u8],
    mut look: impl FnMut(&[u8]) -> Result<Option<KeptVersion>, E>,
) -> Result<Vec<u8>, E> {
    if look(name)?.is_none() {
        return Ok(name.to_vec());
    }
    let mut taken = Vec::new();
    for number in 1..=SLOTS {
        let slot = with_suffix(name, &format!("r{number}"));
        match look(&slot)? {
            Some(version) => taken.push((version, slot)),
            None => return Ok(slot),
        }
    }
    taken.sort_by_key(|(version, _)| version.kept_at);
    let most = taken
        .iter()
        .map(|(version, _)| version.size)
        .max()
        .unwrap_or(0);
    let newest_from = |size| taken.iter().rposition(|(version, _)| version.size >= size);
    // Complete saves differ in size by a few bytes.
    let spared = [newest_from(most), newest_from(most - most / 100)];
    let oldest = (0..taken.len())
        .find(|&index| !spared.contains(&Some(index)))
        .unwrap_or(0);
    Ok(taken.swap_remove(oldest).1)
}

/// Such as `log.~1~`. A name that is too long for that is cut, and told from others by its hash.
pub(crate) fn with_suffix(name: &[u8], suffix: &str) -> Vec<u8> {
    if name.len() <= LONGEST_STEM {
        return [name, b".~", suffix.as_bytes(), b"~"].concat();
    }
    let hash = format!("{:08x}", crc32fast::hash(name));
    let start = &name[..LONGEST_STEM - hash.len()];
    // Not in the middle of a character, which a bucket could not hold.
    let start =
        str::from_utf8(name).map_or(start, |text| &name[..text.floor_char_boundary(start.len())]);
    with_suffix(&[start, hash.as_bytes()].concat(), suffix)
}

/// Returns `path` without the suffix that [`with_suffix`] gave it, if it has one.
pub(crate) fn original_name(path: &[u8]) -> &[u8] {
    let Some(rest) = path.strip_suffix(b"~") else {
        return path;
    };
    let start = rest.windows(2).rposition(|pair| pair == b".~");
    start
        .filter(|&start| !rest[start..].contains(&b'/'))
        .map_or(path, |start| &path[..start])
}

/// Whether a file is named like a log. A log is open for as long as its program runs, and any part
/// of it is of use, so it does not wait to be closed.
pub fn is_log(path: &RelativePath) -> bool {
    const ENDINGS: [&[u8]; 8] = [
        b"log", b"out", b"err", b"txt", b"csv", b"jsonl", b"stdout", b"stderr",
    ];
    let mut parts = path.name().rsplit(|&byte| byte == b'.');
    // A rotated log ends in a number.
    let ending = parts
        .clone()
        .find(|part| !part.iter().all(u8::is_ascii_digit));
    ending.is_some_and(|ending| ENDINGS.contains(&ending)) || parts.any(|part| part == b"tfevents")
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::time::{Duration, UNIX_EPOCH};

    use super::*;

    /// The sizes that stay, after versions of these sizes were kept in turn.
    fn survivors(sizes: &[u64]) -> Vec<u64> {
        let mut kept = BTreeMap::new();
        for (second, &size) in (0..).zip(sizes) {
            let Ok(name) = kept_version_name(b"w", |name| {
                Ok::<_, std::convert::Infallible>(kept.get(name).copied())
            });
            kept.insert(
                name,
                KeptVersion {
                    size,
                    kept_at: UNIX_EPOCH + Duration::from_secs(second),
                },
            );
        }
        let mut versions: Vec<_> = kept.into_values().collect();
        versions.sort_by_key(|version| version.kept_at);
        versions.iter().map(|version| version.size).collect()
    }

    #[test]
    fn first_and_largest_and_three_newest_stay() {
        assert_eq!(survivors(&[5, 6, 7]), [5, 6, 7]);
        assert_eq!(survivors(&[1, 2, 900, 3, 4, 5, 6, 7, 8]), [1, 900, 6, 7, 8]);
        assert_eq!(survivors(&[1, 2, 3, 4, 5, 6, 7, 8]), [1, 5, 6, 7, 8]);
    }

    #[test]
    fn last_complete_save_stays_beside_one_that_is_a_little_larger() {
        assert_eq!(
            survivors(&[1000, 1003, 1001, 900, 700, 500, 300]),
            [1000, 1003, 1001, 500, 300]
        );
    }

    #[test]
    fn long_names_fit_and_stay_apart() {
        let [a, b] = ["a", "b"].map(|end| with_suffix(("é".repeat(127) + end).as_bytes(), "r1"));
        assert!(a != b && a.len() <= 255 && str::from_utf8(&a).is_ok());
    }

    #[test]
    fn logs_are_told_by_name() {
        let is = |name| is_log(&RelativePath::new(name).unwrap());
        assert!(
            [
                "a/train.log",
                "train.log.1",
                "stdout",
                "events.out.tfevents.17.host"
            ]
            .into_iter()
            .all(is)
        );
        assert!(
            !["last.pt", "log/model", "state.json", "catalog", "12"]
                .into_iter()
                .any(is)
        );
    }
}
