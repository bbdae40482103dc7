//! Takes the server's own paths out of what a tenant is told.

use std::path::Path;

use super::Rights;

const HIDDEN: &str = "(server)";

impl Rights {
    /// `text` with the tenant's folder as `.`, and without the server's other paths.
    pub(crate) fn show(&self, text: &str) -> String {
        let Some(bounds) = &self.bounds else {
            return text.to_owned();
        };
        let mut text = replace_path(text, self.folder(), ".");
        for file in &bounds.server_files {
            let name = file.file_name().unwrap_or_default().display();
            text = replace_path(&text, file, &format!("{HIDDEN}/{name}"));
        }
        replace_path(&text, &bounds.server_state, HIDDEN)
    }
}

/// Only where `path` is a whole path or the start of one, and not a part of a node's.
fn replace_path(text: &str, path: &Path, with: &str) -> String {
    let path = path.to_string_lossy();
    let mut shown = String::new();
    let mut copied = 0;
    let in_name = |character: char| character.is_alphanumeric() || "-_".contains(character);
    for (start, found) in text.match_indices(&*path) {
        let before = &text[..start];
        let end = start + found.len();
        if !before.ends_with(|last| in_name(last) || last == ':')
            && !text[end..].starts_with(in_name)
        {
            shown.extend([&text[copied..start], with]);
            copied = end;
        }
    }
    shown + &text[copied..]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_path_of_this_machine_is_replaced() {
        let text = "cannot copy \"/data/a\" and /data to w1:/data/a, /mnt/data or /data2";
        let shown = "cannot copy \"./a\" and . to w1:/data/a, /mnt/data or /data2";
        assert_eq!(replace_path(text, Path::new("/data"), "."), shown);
    }
}
