//! `--help`, and shell completions.

use crate::harness::{Run, Sandbox};

/// The words of each command under `words`, and of those under them, with its help.
fn commands(sandbox: &Sandbox, words: &str) -> Vec<(String, String)> {
    let help = sandbox
        .command(&[])
        .args(words.split(' ').skip(1))
        .arg("--help")
        .run()
        .ok()
        .text();
    let listed = help
        .lines()
        .skip_while(|line| *line != "Commands:")
        .skip(1)
        .take_while(|line| !line.is_empty());
    let names = listed
        .filter_map(|line| line.get(2..)?.split(' ').next())
        .filter(|name| !["", "help"].contains(name));
    let mut found: Vec<_> = names
        .flat_map(|name| commands(sandbox, &format!("{words} {name}")))
        .collect();
    found.push((words.to_owned(), help));
    found
}

#[test]
fn every_command_shows_an_example_of_itself() {
    let commands = commands(&Sandbox::new(), "nodeferry");
    assert!(
        commands
            .iter()
            .any(|(words, _)| words == "nodeferry plugin rollback")
    );
    for (words, help) in commands {
        let examples = help
            .split_once("\nExample")
            .map_or("", |(_, examples)| examples);
        assert!(examples.contains(&words), "{help}");
    }
}

#[test]
fn bash_completes_commands_and_flags() {
    let sandbox = Sandbox::new();
    sandbox.write("script", sandbox.run(&["completions", "bash"]).ok().stdout);
    let complete = |line: &str| {
        let ask = r#". ./script; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
                     _nodeferry nodeferry "${@: -1}" "${@: -2:1}"; echo "${COMPREPLY[*]}""#;
        sandbox
            .program("bash")
            .args(["-c", ask, "bash"])
            .args(line.split(' '))
            .run()
            .ok()
            .text()
    };
    assert_eq!(complete("nodeferry plugin ro"), "rollback\n");
    assert_eq!(complete("nodeferry sync --se"), "--selector --server\n");
    assert!(
        sandbox
            .run(&["completions", "zsh"])
            .ok()
            .text()
            .starts_with("#compdef nodeferry")
    );
}
