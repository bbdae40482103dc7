//! The engine's messages, as a tenant may see them.

use std::path::Path;

use super::Rights;

const HIDDEN: &str = "(server)";

/// The engine advises a user who has a command line and keys of their own.
const REMEDIES: [(&str, &str); 7] = [
    ("add to `provider.grants`", "the tenant's grants (and `provider.grants`, if set) need"),
    ("and run `docker login", "and ask the operator for `docker login"),
    (
        "Pass --kubeconfig or set KUBECONFIG; for other kinds of node, pass a config file with -f. `nodeferry demo` needs no cluster",
        ASK,
    ),
    ("set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or name a profile in AWS_PROFILE", ASK_FOR_KEYS),
    ("set GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`", ASK_FOR_KEYS),
    ("Log in again, or check the kubeconfig's credentials", ASK),
    ("Set XDG_STATE_HOME to a folder of your own", "Tell the operator"),
];
const ASK: &str = "Ask the operator to check the tenant's `kubernetes`";
const ASK_FOR_KEYS: &str = "ask the operator to check the tenant's `buckets`";

impl Rights {
    /// `text` with the tenant's folder as `.`, and without the server's other paths.
    pub(crate) fn show(&self, text: &str) -> String {
        let Some(bounds) = &self.bounds else { return text.to_owned() };
        let mut text = replace_path(text, self.folder(), ".");
        for file in &bounds.server_files {
            let name = file.file_name().unwrap_or_default().display();
            text = replace_path(&text, file, &format!("{HIDDEN}/{name}"));
        }
        let text = replace_path(&text, &bounds.server_state, HIDDEN);
        REMEDIES.iter().fold(text, |text, (for_user, for_tenant)| text.replace(for_user, for_tenant))
    }
}

/// Only where `path` is a whole path or the start of one, and not a part of a node's.
fn replace_path(text: &str, path: &Path, with: &str) -> String {
    let (path, mut shown, mut copied) = (path.to_string_lossy(), String::new(), 0);
    let in_name = |character: char| character.is_alphanumeric() || "-_".contains(character);
    for (start, found) in text.match_indices(&*path) {
        let (before, end) = (&text[..start], start + found.len());
        if !before.ends_with(|last| in_name(last) || last == ':') && !text[end..].starts_with(in_name) {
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
