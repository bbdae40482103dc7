//! Sets one token in the text of a kubeconfig. Comments, layout and unknown keys stay as they are.

use super::{Login, REFRESH_TOKEN};

/// Tries each place where the token may stand, until the parser reads the new one for this user.
pub(super) fn set(text: &str, user: &str, key: &str, token: &str) -> Result<String, String> {
    let read = |text: &str| Login::in_text(text, user)?.0.remove(key);
    let candidates = match read(text) {
        Some(old) => replacements(text, &old, token),
        None => insertions(text, key, token),
    };
    let edited = candidates
        .into_iter()
        .find(|edited| read(edited).as_deref() == Some(token));
    edited.ok_or_else(|| {
        format!("the {key} of user {user} cannot be edited. Write it on one line, in quotes")
    })
}

fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

fn replacements(text: &str, old: &str, new: &str) -> Vec<String> {
    // Go's JSON escapes these three.
    let escaped = quoted(old)
        .replace('&', r"\u0026")
        .replace('<', r"\u003c")
        .replace('>', r"\u003e");
    let spellings = [
        (quoted(old), quoted(new)),
        (escaped, quoted(new)),
        (format!("'{old}'"), quoted(new)),
        (
            old.to_owned(),
            if is_plain(new) {
                new.to_owned()
            } else {
                quoted(new)
            },
        ),
        // In a block scalar, quotes would be part of the value.
        (old.to_owned(), new.to_owned()),
    ];
    let mut edits = Vec::new();
    for (from, to) in spellings.iter().filter(|(from, _)| !from.is_empty()) {
        for (start, _) in text.match_indices(from) {
            edits.push([&text[..start], to, &text[start + from.len()..]].concat());
        }
    }
    edits
}

/// Whether every YAML parser reads it as text without quotes. kubectl's takes `0123` for a number
/// and `off` for false.
fn is_plain(token: &str) -> bool {
    token.len() > "false".len()
        && token.starts_with(|first: char| first.is_ascii_alphabetic())
        && token
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}

/// Puts a new entry before that of the refresh token, in block style or in flow style.
fn insertions(text: &str, key: &str, token: &str) -> Vec<String> {
    let mut edits = Vec::new();
    for (found, _) in text.match_indices(REFRESH_TOKEN) {
        let before = text[..found].trim_end_matches(['"', '\'']);
        let after = &text[before.len()..];
        let indent = before.rsplit('\n').next().unwrap_or_default();
        edits.push(format!("{before}{key}: {}\n{indent}{after}", quoted(token)));
        edits.push(format!(
            "{before}{}: {}, {after}",
            quoted(key),
            quoted(token)
        ));
    }
    edits
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kubeconfig(config: &str) -> String {
        format!(
            "# old\nusers:\n- name: other\n  user: {{token: old}}\n- name: ada\n  user:\n    auth-provider:\n      \
             name: oidc\n      config:{config}\n"
        )
    }

    #[test]
    fn only_the_token_changes_however_it_is_written() {
        for (before, after) in [
            (
                "\n        id-token: old # mine",
                "\n        id-token: renewed # mine",
            ),
            (
                "\n        id-token: >-\n          old",
                "\n        id-token: >-\n          renewed",
            ),
            (" {id-token: 'old'}", r#" {id-token: "renewed"}"#),
            (r#" {id-token: ""}"#, r#" {id-token: "renewed"}"#),
            (
                r#" {"id-token": "a\u0026b"}"#,
                r#" {"id-token": "renewed"}"#,
            ),
            (
                "\n        refresh-token: r",
                "\n        id-token: \"renewed\"\n        refresh-token: r",
            ),
            (
                r#" {"refresh-token": "r"}"#,
                r#" {"id-token": "renewed", "refresh-token": "r"}"#,
            ),
        ] {
            assert_eq!(
                set(&kubeconfig(before), "ada", "id-token", "renewed").unwrap(),
                kubeconfig(after)
            );
        }
    }

    #[test]
    fn a_token_that_yaml_would_misread_is_quoted() {
        for token in ["0123456", "off", "a: b # c", "x\ny: z"] {
            let edited = set(
                &kubeconfig("\n        id-token: old"),
                "ada",
                "id-token",
                token,
            )
            .unwrap();
            assert_eq!(
                edited,
                kubeconfig(&format!("\n        id-token: {}", quoted(token)))
            );
        }
    }
}
