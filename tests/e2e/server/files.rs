//! The file routes: what they write is checked on the server's disk, at first hand.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::symlink;
use std::path::Path;

use rustix::process::Signal;
use serde_json::json;

use super::{Client, LOCAL_TENANTS, Response, Server};
use crate::harness::{Tree, noise, wait_until};

fn put(client: &Client, path: &str, contents: impl AsRef<[u8]>) -> Response {
    client.send("PUT", &format!("/v1/files?path={path}"), contents.as_ref())
}

fn rename(client: &Client, from: &str, to: &str) -> Response {
    client.post("/v1/moves", json!({"from": from, "to": to}))
}

#[track_caller]
fn paths(client: &Client, query: &str) -> Vec<String> {
    let entries = client.get(&format!("/v1/entries?{query}")).ok().list();
    entries
        .iter()
        .map(|entry| entry["path"].as_str().unwrap().to_owned())
        .collect()
}

fn chunked_head(client: &Client, path: &str) -> String {
    let head = client.head("PUT", &format!("/v1/files?path={path}"), 0);
    head.replace("content-length: 0", "transfer-encoding: chunked")
}

/// Sends `contents` with no length, and returns the whole reply.
fn put_chunked(client: &Client, path: &str, contents: &[u8]) -> String {
    let mut request = chunked_head(client, path).into_bytes();
    for chunk in contents.chunks(70_000).chain([&[][..]]) {
        request.extend([format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat());
    }
    let (mut stream, mut reply) = (client.connect(), Vec::new());
    // A server that refuses a request need not read all of it.
    _ = stream.write_all(&request);
    _ = stream.read_to_end(&mut reply);
    String::from_utf8(reply).unwrap()
}

/// Sends half of a file, and returns once the server is writing it.
fn put_half(client: &Client, folder: &Path, path: &str) -> impl Write + use<> {
    let mut stream = client.connect();
    stream
        .write_all(
            client
                .head("PUT", &format!("/v1/files?path={path}"), 4 << 20)
                .as_bytes(),
        )
        .unwrap();
    stream.write_all(&noise("half", 2 << 20)).unwrap();
    wait_until("the server is writing", || {
        folder.join(".nodeferry/tmp").exists()
    });
    stream
}

#[test]
fn file_comes_back_exactly_whole_or_in_ranges() {
    let server = Server::start(LOCAL_TENANTS);
    let (red, contents) = (server.writer("red"), noise("file", 3_000_001));
    put(&red, "runs/a%20b/%C3%A9%2B.bin", &contents).is(204);
    assert!(fs::read(server.folder("red").join("runs/a b/é+.bin")).unwrap() == contents);
    let url = "/v1/files?path=runs/a%20b/%C3%A9%2B.bin";
    let whole = red.get(url).is(200);
    assert!(whole.body == contents);

    let ranges = [
        ("0-0", 0..1),
        ("10-1000009", 10..1_000_010),
        ("2999999-", 2_999_999..3_000_001),
    ];
    let ends = [
        ("-5", 2_999_996..3_000_001),
        ("3000000-9999999", 3_000_000..3_000_001),
    ];
    for (asked, range) in ranges.into_iter().chain(ends) {
        let part = red
            .with_header("range", &format!("bytes={asked}"))
            .get(url)
            .is(206);
        assert_eq!(
            part.header("content-range").unwrap(),
            format!("bytes {}-{}/3000001", range.start, range.end - 1)
        );
        assert!(part.body == contents[range], "{asked}");
    }
    let beyond = red
        .with_header("range", "bytes=3000001-")
        .get(url)
        .is(416)
        .says("3000001 bytes");
    assert_eq!(beyond.header("content-range"), Some("bytes */3000001"));
    for ignored in ["bytes=5-2", "bytes=0-1,4-5", "lines=1-2"] {
        assert_eq!(
            red.with_header("range", ignored)
                .get(url)
                .is(200)
                .body
                .len(),
            contents.len()
        );
    }

    // The rest of an old version is never glued to the start of a new one.
    let rest = red
        .with_header("range", "bytes=1-")
        .with_header("if-range", whole.header("etag").unwrap());
    rest.get(url).is(206);
    red.send("PUT", url, b"new").is(204);
    assert_eq!(rest.get(url).is(200).text(), "new");

    assert!(put_chunked(&red, "chunked", &contents).starts_with("HTTP/1.1 204"));
    assert!(red.get("/v1/files?path=chunked").ok().body == contents);
    put(&red, "empty", "").is(204);
    assert_eq!(red.get("/v1/files?path=empty").is(200).text(), "");
    assert!(!server.folder("red").join(".nodeferry").exists());
    server.writer("blue").get("/v1/files?path=chunked").is(404);
}

#[test]
fn folders_are_listed_made_moved_and_deleted() {
    let server = Server::start(LOCAL_TENANTS);
    let red = server.writer("red");
    put(&red, "a/b/one", "1").is(204);
    put(&red, "a.txt", "22").is(204);
    for _ in 0..2 {
        red.send("PUT", "/v1/folders?path=a/empty/deep", b"")
            .is(204);
    }
    assert_eq!(paths(&red, ""), ["a", "a.txt"]);
    assert_eq!(
        paths(&red, "path=a&depth=all"),
        ["a/b", "a/b/one", "a/empty", "a/empty/deep"]
    );
    assert_eq!(paths(&red, "depth=0"), [""]);
    let entry = &red.get("/v1/entries?path=a.txt&depth=0").ok().list()[0];
    assert_eq!(
        (&entry["kind"], &entry["size"]),
        (&json!("file"), &json!(2))
    );
    let written = fs::metadata(server.folder("red").join("a.txt"))
        .unwrap()
        .modified()
        .unwrap();
    assert_eq!(
        entry["modified"],
        humantime::format_rfc3339_millis(written).to_string()
    );

    red.get("/v1/entries?path=a.txt")
        .is(409)
        .says("where a folder is needed");
    red.get("/v1/entries?path=a.txt/below").is(404);
    red.get("/v1/files?path=a")
        .is(409)
        .says("where a file is needed");
    put(&red, "a", "x").is(409).says("where a file is needed");
    put(&red, "a.txt/below", "x")
        .is(409)
        .says("where a folder is needed");
    red.send("PUT", "/v1/folders?path=a.txt", b"").is(409);
    rename(&red, "a", "a/b/inside")
        .is(400)
        .says("inside itself");
    rename(&red, "a/empty", "a/b").is(409).says("not empty");
    rename(&red, "gone", "made/for/nothing").is(404);
    red.delete("/v1/files?path=a")
        .is(409)
        .says("recursive=true");
    red.delete("/v1/files?path=&recursive=true")
        .is(400)
        .says("inside your folder");

    // Nothing could scan or delete a tree that moves had made ever deeper.
    rename(&red, "a", &["x"; 127].join("/"))
        .is(400)
        .says("too deep");

    rename(&red, "a/b", "c/d").is(204);
    rename(&red, "a.txt", "c/d/one").is(204);
    red.delete("/v1/files?path=a&recursive=true").is(204);
    red.delete("/v1/files?path=a").is(404);
    assert_eq!(paths(&red, "depth=all"), ["c", "c/d", "c/d/one"]);
    assert_eq!(
        fs::read(server.folder("red").join("c/d/one")).unwrap(),
        b"22"
    );

    // More than one batch of the reply.
    let names: Vec<String> = (0..2500).map(|number| format!("c/d/{number:04}")).collect();
    red.delete("/v1/files?path=c/d/one").is(204);
    names
        .iter()
        .for_each(|name| fs::write(server.folder("red").join(name), "").unwrap());
    assert_eq!(paths(&red, "path=c/d"), names);
}

#[test]
fn no_path_or_link_leads_out_and_the_private_folder_is_hidden() {
    let server = Server::start(LOCAL_TENANTS);
    let (red, folder) = (server.writer("red"), server.folder("red"));
    put(&red, "own", "mine").is(204);
    put(&server.writer("blue"), "secret", "theirs").is(204);
    symlink("../blue", folder.join("door")).unwrap();
    symlink("../blue/secret", folder.join("peek")).unwrap();
    server
        .sandbox
        .write("state/files/red/.nodeferry/conflicts/kept", "");
    let before = Tree::read(&server.sandbox.path("state/files"));

    let (absolute, long) = (
        server.folder("blue").join("secret").display().to_string(),
        "x".repeat(256),
    );
    let malformed = [
        "../blue/secret",
        &absolute,
        "own/",
        "a//b",
        ".nodeferry/conflicts/kept",
        "a%00b",
        "a%FF",
        &long,
    ];
    let refused = malformed
        .into_iter()
        .map(|path| (path, [400, 400]))
        .chain([("door/secret", [404, 409])]);
    for (path, [reading, writing]) in refused {
        red.get(&format!("/v1/files?path={path}")).is(reading);
        red.get(&format!("/v1/entries?path={path}&depth=0"))
            .is(reading);
        red.delete(&format!("/v1/files?path={path}&recursive=true"))
            .is(reading);
        put(&red, path, "x").is(writing);
        red.send("PUT", &format!("/v1/folders?path={path}"), b"")
            .is(writing);
        if !path.contains('%') {
            rename(&red, path, "stolen").is(reading);
            rename(&red, "own", path).is(writing);
        }
    }
    red.get("/v1/files?path=peek")
        .is(409)
        .says("no link is followed");
    red.get("/v1/entries?path=door").is(409);
    assert_eq!(paths(&red, "depth=all"), ["door", "own", "peek"]);
    assert_eq!(
        red.get("/v1/entries?path=door&depth=0").ok().list()[0]["kind"],
        "link"
    );
    Tree::read(&server.sandbox.path("state/files")).assert_same(&before);

    // These act on the link itself.
    put(&red, "peek", "replaced").is(204);
    red.delete("/v1/files?path=door&recursive=true").is(204);
    assert_eq!(
        fs::read(server.folder("blue").join("secret")).unwrap(),
        b"theirs"
    );
}

#[test]
fn token_that_is_held_to_a_folder_has_it_for_its_top() {
    let server = Server::start(LOCAL_TENANTS);
    let red = server.writer("red");
    let held = server.client(&["--tenant", "red", "--role", "write", "--folder", "runs/7"]);
    put(&red, "runs/70/other", "not for it").is(204);
    put(&held, "a/weights", "w").is(204);
    rename(&held, "a", "b").is(204);
    assert_eq!(paths(&held, "depth=all"), ["b", "b/weights"]);
    assert_eq!(paths(&held, "depth=0"), [""]);
    assert_eq!(red.get("/v1/files?path=runs/7/b/weights").ok().text(), "w");
    held.get("/v1/files?path=../70/other").is(400);
    held.get("/v1/files?path=runs/70/other").is(404);
    held.delete("/v1/files?path=&recursive=true").is(400);
    rename(&held, "", "elsewhere").is(400);

    // A node could sync a link into the place of the held folder.
    red.delete("/v1/files?path=runs/7&recursive=true").is(204);
    symlink("70", server.folder("red").join("runs/7")).unwrap();
    held.get("/v1/files?path=other").is(404);
    held.get("/v1/entries").is(409);
    put(&held, "other", "x").is(409);
}

#[test]
fn upload_that_is_cut_short_is_never_seen_and_leaves_nothing() {
    let server = Server::start(LOCAL_TENANTS);
    let (red, folder) = (server.writer("red"), server.folder("red"));
    put(&red, "kept", "old").is(204);
    let before = Tree::read(&folder);
    for path in ["kept", "new/file"] {
        let stream = put_half(&red, &folder, path);
        assert_eq!(paths(&red, "depth=all"), ["kept"]);
        assert_eq!(red.get("/v1/files?path=kept").ok().text(), "old");
        drop(stream);
        wait_until("the draft is gone", || !folder.join(".nodeferry").exists());
        Tree::read(&folder).assert_same(&before);
    }

    // With no length, only the last chunk says that a file is whole.
    let (mut stream, head) = (red.connect(), chunked_head(&red, "kept"));
    stream
        .write_all(format!("{head}3\r\nnew\r\n").as_bytes())
        .unwrap();
    wait_until("the server is writing", || {
        folder.join(".nodeferry").exists()
    });
    drop(stream);
    wait_until("the draft is gone", || !folder.join(".nodeferry").exists());
    Tree::read(&folder).assert_same(&before);

    // What a killed server left goes with the next write.
    let _stream = put_half(&red, &folder, "kept");
    let server = server.restart(Signal::KILL);
    let red = server.writer("red");
    assert_eq!(red.get("/v1/files?path=kept").ok().text(), "old");
    put(&red, "kept", "new").is(204);
    assert!(!folder.join(".nodeferry").exists());
}

#[test]
fn reader_beside_many_writers_of_one_file_sees_only_whole_versions() {
    let server = Server::start(LOCAL_TENANTS);
    let red = &server.writer("red");
    std::thread::scope(|scope| {
        for writer in 0..6 {
            scope.spawn(move || {
                for _ in 0..10 {
                    put(red, "made/by/all", vec![writer; 1_200_000]).is(204);
                    let seen = red.get("/v1/files?path=made/by/all").ok().body;
                    assert!(seen == vec![seen[0]; 1_200_000]);
                }
            });
        }
    });
    assert!(!server.folder("red").join(".nodeferry").exists());
}

#[test]
fn uploads_count_against_disk_and_transfers() {
    let server = Server::start(
        "version: 1\ndefaults: {quotas: {disk: 6MiB, transfers: 1}}\ntenants: {red: {}, blue: {}}",
    );
    let (red, folder) = (server.writer("red"), server.folder("red"));
    let quota = |refused: Response| refused.is(429).json()["error"]["quota"].clone();
    put(&red, "small", "x").is(204);
    let stream = put_half(&red, &folder, "slow");
    assert_eq!(quota(put(&red, "second", "x")), "transfers");
    assert_eq!(quota(red.get("/v1/files?path=small")), "transfers");
    put(&server.writer("blue"), "unaffected", "x").is(204);
    drop(stream);

    let large = noise("large", 4 << 20);
    let upload = |path| put_chunked(&red, path, &large);
    wait_until("what the cut upload held is free again", || {
        upload("first").starts_with("HTTP/1.1 204")
    });
    // A length that cannot fit is refused before any of the body is sent.
    let (mut stream, mut reply) = (red.connect(), String::new());
    stream
        .write_all(
            red.head("PUT", "/v1/files?path=second", large.len())
                .as_bytes(),
        )
        .unwrap();
    stream.read_to_string(&mut reply).unwrap();
    for reply in [reply, upload("second")] {
        assert!(
            reply.starts_with("HTTP/1.1 429") && reply.contains(r#""quota":"disk""#),
            "{reply}"
        );
    }
    assert_eq!(paths(&red, "depth=all"), ["first", "small"]);
    red.delete("/v1/files?path=first").is(204);
    wait_until("the deleted file's room is free again", || {
        upload("second").starts_with("HTTP/1.1 204")
    });
}
