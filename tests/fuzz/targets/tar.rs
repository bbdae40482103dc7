//! Feeds the tar reader, and checks that it changes nothing beside its own folder.
#![no_main]

use std::fs;
use std::process::Command;

// By its path, since the rest of its crate would bring a Wasm compiler into the fuzzer.
#[path = "../../../host/cluster/src/node/tar/unpack.rs"]
mod unpack;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let parent = tempfile::tempdir().unwrap();
    let (root, outside) = (parent.path().join("root"), parent.path().join("a"));
    fs::create_dir(&root).unwrap();
    fs::write(&outside, "untouched").unwrap();

    let _ = unpack::unpack(&with_checksums(bytes)[..], &root);
    assert_eq!(fs::read_dir(parent.path()).unwrap().count(), 2);
    assert_eq!(fs::read(&outside).unwrap(), b"untouched");
    if fs::remove_dir_all(&root).is_err() {
        Command::new("chmod")
            .args(["-R", "u+rwx"])
            .arg(&root)
            .status()
            .unwrap();
    }
});

/// Without this, hardly any mutated header would get past the library's first check.
fn with_checksums(bytes: &[u8]) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    for block in bytes.chunks_exact_mut(512).filter(|block| block[0] != 0) {
        let mut header = tar::Header::from_byte_slice(block).clone();
        header.set_cksum();
        block.copy_from_slice(header.as_bytes());
    }
    bytes
}
