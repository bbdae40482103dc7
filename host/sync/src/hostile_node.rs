//! Tests against a node that lies, which no real agent does.

use std::fs;
use std::io::BufReader;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;

use crate::wire::greeting;
use crate::wire::message::{Certainty, Header, Operation, Piece, Version};
use crate::wire::mux::{Mux, Role};
use crate::*;

/// An entry, with a path that nothing has checked.
type RawEntry = (&'static str, Kind, Status, bool);

#[derive(Clone)]
struct Lies {
    shape: Shape,
    entries: Vec<RawEntry>,
    pieces: fn() -> Vec<Piece<'static>>,
}

fn entry(path: &'static str, kind: Kind) -> RawEntry {
    (
        path,
        kind,
        Status::new(0o644, 4, Timestamp::default()),
        true,
    )
}

fn listing(entries: Vec<RawEntry>) -> Lies {
    Lies {
        shape: Shape::Folder,
        entries,
        pieces: Vec::new,
    }
}

fn tell(lies: &Lies, mut channel: Channel) -> Result<()> {
    channel.receive::<ChannelKind>()?;
    loop {
        match channel.receive()? {
            Operation::Scan { .. } => {
                channel.send(&Some(&lies.entries))?;
                channel.send(&None::<()>)?;
                channel.say(&Ok::<_, Error>(Survey {
                    shape: lies.shape,
                    ..Survey::default()
                }))?;
            }
            Operation::Read { .. } => (lies.pieces)()
                .iter()
                .try_for_each(|piece| channel.say(piece))?,
            _ => channel.say(&Err::<(), _>(Error::invalid("\x1b[2Jno")))?,
        }
    }
}

/// Pulls from the liar into a folder that has one file. Returns the error, once sure of no harm.
fn refusal(lies: Lies) -> String {
    let (host, mut node) = UnixStream::pair().unwrap();
    thread::spawn(move || {
        let mut reader = BufReader::new(node.try_clone().unwrap());
        greeting::send(&mut node)
            .and_then(|()| greeting::expect(&mut reader))
            .unwrap();
        let mux = Mux::start(Role::Agent, reader, node).unwrap();
        while let Ok(stream) = mux.accept() {
            let lies = lies.clone();
            thread::spawn(move || tell(&lies, Channel::new(Arc::new(stream))));
        }
    });
    let agent = Agent::connect(host.try_clone().unwrap(), host, Vec::new()).unwrap();
    let source = &Location::node(
        agent,
        NodeIdentity {
            name: "liar".into(),
            instance: "1".into(),
        },
        "/data",
    );

    let around = tempfile::tempdir().unwrap();
    let folder = around.path().join("destination");
    fs::create_dir(&folder).unwrap();
    fs::write(folder.join("file"), "old").unwrap();
    let options = &Options {
        delete: true,
        excludes: Excludes::new([".git"]).unwrap(),
        ..Options::default()
    };
    let (ledger, scope, progress, cancel) = &Default::default();
    let error = Pass {
        source,
        destination: &Location::driver(&folder),
        ledger,
        options,
        scope,
        progress,
        cancel,
    }
    .run()
    .unwrap_err();

    assert_eq!(
        [around.path(), &folder].map(|folder| fs::read_dir(folder).unwrap().count()),
        [1, 1]
    );
    assert_eq!(fs::read_to_string(folder.join("file")).unwrap(), "old");
    error.to_string()
}

#[test]
fn a_path_out_of_the_destination_is_refused() {
    for path in [
        "../escaped",
        "/tmp/escaped",
        "a/../../escaped",
        ".nodeferry/tmp",
    ] {
        let error = refusal(listing(vec![entry(path, Kind::File)]));
        assert!(
            error.starts_with("liar: refused") && error.contains("a path that is absolute, has .."),
            "{error}"
        );
    }
}

#[test]
fn a_path_through_a_link_is_refused() {
    let link = || entry("up", Kind::Link(LinkTarget::new(*b"..")));
    assert!(
        refusal(listing(vec![link(), entry("up/escaped", Kind::File)]))
            .contains("leads through a link")
    );
    assert!(refusal(listing(vec![link(), entry("up", Kind::Folder)])).contains("twice"));
}

#[test]
fn an_excluded_path_is_refused() {
    let entries = vec![
        entry(".git", Kind::Folder),
        entry(".git/config", Kind::File),
    ];
    assert!(refusal(listing(entries)).contains("not asked for"));
}

#[test]
fn a_link_in_place_of_the_whole_folder_is_refused() {
    let lies = Lies {
        shape: Shape::Single,
        ..listing(vec![entry("data", Kind::Link(LinkTarget::new(*b"/etc")))])
    };
    assert!(refusal(lies).contains("a link in place of"));
}

#[test]
fn content_that_does_not_add_up_never_replaces_a_file() {
    const BEGIN: Piece<'_> = Piece::Begin(Header {
        size: 4,
        mode: 0o644,
        modified: Timestamp {
            seconds: 0,
            nanoseconds: 0,
        },
        sparse: false,
        is_open: false,
    });
    const END: Piece<'_> = Piece::End {
        digest: [1; 16],
        version: Version {
            stamp: Stamp(1),
            certainty: Certainty::Settled,
        },
    };
    let sending = |pieces| {
        refusal(Lies {
            pieces,
            ..listing(vec![entry("file", Kind::File)])
        })
    };
    assert!(sending(|| vec![BEGIN, Piece::Data(b"evil"), END]).contains("does not match its hash"));
    assert!(sending(|| vec![BEGIN, Piece::Data(b"too long")]).contains("do not add up"));
    assert!(sending(|| vec![BEGIN, Piece::Hole { length: u64::MAX }]).contains("do not add up"));
    assert!(sending(|| vec![BEGIN, Piece::Same { length: 4 }]).contains("not offered"));
    assert!(sending(|| vec![BEGIN, BEGIN]).contains("inside another"));
    assert!(sending(|| vec![END]).contains("outside any file"));
    assert!(sending(|| vec![Piece::Abandon(Outcome::Done(Stamp(1)))]).contains("vouched"));
}

#[test]
fn a_nodes_error_cannot_drive_the_terminal() {
    let pieces = || {
        vec![Piece::Abandon(Outcome::Failed(Error::invalid(
            "\x1b[2Jgone",
        )))]
    };
    let error = refusal(Lies {
        pieces,
        ..listing(vec![entry("file", Kind::File)])
    });
    assert!(error.contains("liar: \\u{1b}[2Jgone"), "{error}");
}
