//! Choosing what to copy: globs, `.gitignore` files, several sources and wildcards.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::harness::{Run, Sandbox, Tree, wait_until};

fn files(folder: &Path) -> BTreeSet<String> {
    let paths = Tree::read(folder).0.into_keys();
    let files = paths.filter(|path| !folder.join(path).is_dir());
    files.map(|path| path.display().to_string()).collect()
}

fn set(paths: &str) -> BTreeSet<String> {
    paths.split_whitespace().map(String::from).collect()
}

fn write_all(sandbox: &Sandbox, folder: impl AsRef<Path>, paths: &str) {
    for path in paths.split_whitespace() {
        sandbox.write(folder.as_ref().join(path), path);
    }
}

const PROJECT: &str = "train.py a.pyc README.md .env .env.example #notes# !urgent x.log Keep.LOG a{1,2} a1 core \
    build/out.o docs/build/index.html docs/a.md docs/deep/b.md lib/core/mod.py lib/x.log lib/keep.log lib/build \
    data/raw/1.csv data/raw/.gitkeep data/schema.json node_modules/p/i.js web/node_modules/q/i.js web/dist/app.js \
    runs/1/ckpt/m.pt runs/1/config.yaml runs/2/config.yaml odd[1]/a.txt odd[1]/b.tmp f1.txt fa.txt";

/// Each kind is some files, by their folders.
const KINDS: [&[(&str, &str)]; 14] = [
    &[("", "__pycache__/\n*.py[cod]\nbuild/\n.env\n")],
    &[("", "node_modules\n/web/dist\n*.log\n")],
    &[("", "/build\n/core\ndocs/*.md\n")],
    &[("", ".env*\n!.env.example\n")],
    &[("", "*\n!*/\n!*.py\n!.gitignore\n")],
    &[("", "/*\n!/lib\n/lib/*\n!/lib/core\n")],
    &[("", "data/**\n!data/**/\n!data/**/.gitkeep\n")],
    &[("", "runs/\n!runs/1/config.yaml\n")],
    &[("", "**/ckpt\ndocs/**/*.md\nruns/*/config.yaml\n")],
    &[
        ("", "*.log\n"),
        ("lib", "!keep.log\n/build\n"),
        ("web", "dist/\n"),
    ],
    &[("data/raw", "*\n!.gitkeep\n"), ("odd[1]", "*.tmp\n")],
    &[("", "\u{feff}*.log\r\n# core\r\n\r\nbuild/  \r\n")],
    &[(
        "",
        "\\#notes#\n\\!urgent\na{1,2}\nf[0-9].txt\n[unclosed\n  train.py\n",
    )],
    &[(".git/info", "*.md\n"), ("docs", "!a.md")],
];

#[test]
fn gitignore_chooses_the_files_that_git_does() {
    for kind in KINDS {
        let sandbox = Sandbox::new();
        write_all(&sandbox, "repo", PROJECT);
        let git = |arguments: &[&str]| sandbox.program("git").args(arguments).run().ok().text();
        git(&["init", "-q", "repo"]);
        sandbox.write("../home/.config/git/ignore", "a1\n");
        for (folder, text) in kind {
            let name = if *folder == ".git/info" {
                "exclude"
            } else {
                ".gitignore"
            };
            sandbox.write(Path::new("repo").join(folder).join(name), text);
        }
        for (source, copy) in [("repo", "whole"), ("repo/lib", "part")] {
            let listed = git(&[
                "-C",
                source,
                "ls-files",
                "-z",
                "--others",
                "--exclude-standard",
            ]);
            sandbox.run(&["sync", "--gitignore", source, copy]).ok();
            let expected = listed.split_terminator('\0').map(String::from).collect();
            assert_eq!(files(&sandbox.path(copy)), expected, "{source}: {kind:?}");
        }
    }
}

#[test]
fn what_git_ignores_is_not_deleted_and_the_destination_has_no_say() {
    let sandbox = Sandbox::with_local_nodes(1, "");
    let node = &sandbox.node_ids()[0];
    let app = sandbox.node_home(node).join("app");
    write_all(&sandbox, "src", "main.py local.pt");
    sandbox.write("src/.gitignore", "outputs/\n*.pt\n");
    write_all(
        &sandbox,
        &app,
        "outputs/result old/model.pt old/gone.py stale.py",
    );
    sandbox.write(app.join(".gitignore"), "*.py\n");
    let there = format!("{node}:app");
    sandbox
        .run(&["sync", "--gitignore", "--delete", "src", &there])
        .ok();
    assert_eq!(
        files(&app),
        set(".gitignore main.py old/model.pt outputs/result")
    );

    sandbox.run(&["sync", "--gitignore", &there, "back"]).ok();
    assert_eq!(files(&sandbox.path("back")), set(".gitignore main.py"));
}

#[test]
fn job_follows_an_edit_of_a_gitignore() {
    let job =
        "sync:\n  code: {from: ./src, to: '*:app', gitignore: true, policy: {plugin: live}}\n";
    let sandbox = Sandbox::with_local_nodes(1, job);
    let app = sandbox.node_home(&sandbox.node_ids()[0]).join("app");
    write_all(&sandbox, "src", "main.py extra/a.py");
    sandbox.write("src/.gitignore", "extra/\n.env\n");
    let _watch = sandbox.command(&["watch"]).start();
    wait_until("the code arrives", || app.join("main.py").exists());
    write_all(&sandbox, "src", ".env later.py");
    wait_until("a new file arrives", || app.join("later.py").exists());
    assert!(!app.join("extra").exists());

    sandbox.write("src/.gitignore", ".env\n");
    wait_until("the folder arrives", || app.join("extra/a.py").exists());
    write_all(&sandbox, "src", "extra/b.py");
    wait_until("it is watched", || app.join("extra/b.py").exists());
    assert!(!app.join(".env").exists());
}

#[test]
fn globs_can_be_taken_back_included_and_read_from_a_file() {
    let sandbox = Sandbox::new();
    write_all(
        &sandbox,
        "src",
        "a.json keep.json d/b.json d/m.pt d/keep.json",
    );
    sandbox.write(
        "list",
        "\u{feff}*.json\r\n# not this one:\r\n\r\n!/keep.json\r\n",
    );
    let cases: [(&[&str], &str); 4] = [
        (
            &["--exclude", "*.json", "--exclude", "!keep.json"],
            "keep.json d/keep.json d/m.pt",
        ),
        (&["--exclude-from", "list"], "keep.json d/m.pt"),
        (&["--include", "*.pt"], "d/m.pt"),
        (
            &["--exclude", "*", "--include", "d/*.json"],
            "d/b.json d/keep.json",
        ),
    ];
    for (index, (flags, expected)) in cases.into_iter().enumerate() {
        let copy = index.to_string();
        sandbox.run(&[&["sync", "src", &copy], flags].concat()).ok();
        assert_eq!(files(&sandbox.path(copy)), set(expected), "{flags:?}");
    }
    let missing = sandbox.run(&["sync", "src", "out", "--exclude-from", "absent"]);
    missing.exits(2).says("--exclude-from absent");
}

#[test]
fn several_sources_go_inside_the_destination() {
    let sandbox = Sandbox::with_local_nodes(1, "");
    let node = &sandbox.node_ids()[0];
    let home = sandbox.node_home(node);
    write_all(
        &sandbox,
        "",
        "a.py t[0] t0 .hidden other.py conf/x.yaml lib/b.py lib/a.py",
    );
    write_all(&sandbox, &home, "r.txt app/own");
    let there = format!("{node}:app");
    sandbox
        .run(&[
            "sync", "a.py", "t[0]", ".hidden", "conf/", "lib/b.py", &there,
        ])
        .ok();
    assert_eq!(
        files(&home.join("app")),
        set("a.py t[0] .hidden conf/x.yaml b.py own")
    );

    let conf = format!("{there}/conf");
    sandbox
        .run(&["cp", &conf, &format!("{node}:r.txt"), "new"])
        .ok();
    assert_eq!(files(&sandbox.path("new")), set("conf/x.yaml r.txt"));

    sandbox
        .run(&["cp", "a.py", "absent", "some"])
        .exits(1)
        .says("absent does not exist");
    assert_eq!(files(&sandbox.path("some")), set("a.py"));
    sandbox
        .run(&["cp", "a.py", "lib/a.py", "both"])
        .exits(2)
        .says("one name");
    // The destination was forgotten.
    sandbox.run(&["cp", "a.py", "t0", "other.py"]).exits(1);
    assert_eq!(sandbox.read("other.py"), "other.py");
}

#[test]
fn wildcard_on_a_node_matches_there() {
    let sandbox = Sandbox::with_local_nodes(1, "");
    let node = &sandbox.node_ids()[0];
    let runs = sandbox.node_home(node).join("runs");
    write_all(
        &sandbox,
        &runs,
        "a.log b.log .c.log 1/m.json 1/x 2/m.json t[0] t0",
    );
    fs::set_permissions(&runs, fs::Permissions::from_mode(0o1777)).unwrap();
    for (index, (pattern, expected)) in [
        ("runs/*.log", "a.log b.log"),
        ("~/runs/?/m.json", "1/m.json 2/m.json"),
        ("runs/[1]", "1/m.json 1/x"),
        ("runs/t[0]", "t[0]"),
    ]
    .into_iter()
    .enumerate()
    {
        let copy = format!("{index}/");
        sandbox
            .run(&["cp", &format!("{node}:{pattern}"), &copy])
            .ok();
        assert_eq!(files(&sandbox.path(&copy)), set(expected), "{pattern}");
        let mode = sandbox.path(copy).metadata().unwrap().permissions().mode();
        assert_ne!(mode & 0o1777, 0o1777);
    }
    for pattern in ["runs/*.txt", "runs/*/absent", "absent/*"] {
        let refused = sandbox.run(&["cp", &format!("{node}:{pattern}"), "none"]);
        refused.exits(1).says("nothing matches");
    }
}

#[test]
fn sources_that_could_harm_each_other_or_a_bystander_are_refused() {
    let sandbox = Sandbox::with_local_nodes(1, "");
    let node = &sandbox.node_ids()[0];
    write_all(
        &sandbox,
        sandbox.node_home(node),
        "runs/1/m.json runs/notes/x x/a.json x/b.log y/a.json",
    );
    write_all(&sandbox, "", "A/x B/y out/A out/notes");
    let run = |line: &str| {
        sandbox.run(&Vec::from_iter(
            line.replace('@', &format!("{node}:")).split(' '),
        ))
    };
    run("sync A B out --delete").exits(2).says("--delete");
    run("sync @x/* out --delete").exits(2).says("no wildcard");
    run("cp A/. B/. out").exits(2).says("by itself");
    run("cp @x/*.json @y/a.json out").exits(2).says("by itself");
    run("cp A B out").exits(1).says("a folder in only one");
    assert_eq!(files(&sandbox.path("out")), set("A notes"));

    run("cp @runs/*/m.json out").ok();
    run("cp @x/*.json @x/*.log out").ok();
    assert_eq!(
        files(&sandbox.path("out")),
        set("A notes 1/m.json a.json b.log")
    );
    run("cp @x/*/ out").exits(1).says("nothing matches");
}

#[test]
fn worktree_goes_by_its_repositorys_own_list() {
    let sandbox = Sandbox::new();
    let script = "git init -q repo && cd repo && git -c user.name=a -c user.email=a@b commit -q --allow-empty -m a && \
                  echo secret >>.git/info/exclude && git worktree add -q ../tree && touch ../tree/secret ../tree/code";
    sandbox.program("sh").args(["-c", script]).run().ok();
    sandbox.run(&["sync", "--gitignore", "tree", "copy"]).ok();
    assert_eq!(files(&sandbox.path("copy")), set("code"));
}
