//! Less never destroys more, and a file in the middle of its save replaces nothing.

use std::collections::BTreeSet;
use std::os::unix::fs::symlink;

use super::*;
use crate::minio::files;

fn kept(rig: &Rig) -> BTreeSet<Vec<u8>> {
    files(&rig.result(".nodeferry/replaced"))
        .into_values()
        .collect()
}

#[test]
fn file_that_gives_way_to_a_shorter_one_is_kept_with_a_notice() {
    let rig = Rig::local(1, json!({}));
    rig.write(0, "run/last.pt", "the whole save");
    rig.write(0, "grows", "a");
    rig.flush();
    rig.write(0, "run/last.pt", "a half");
    rig.write(0, "grows", "bc");
    rig.flush()
        .says("the earlier version of \"run/last.pt\" is kept in .nodeferry/replaced/");
    rig.assert_holds("run/last.pt", "a half");
    rig.assert_holds(".nodeferry/replaced/run/last.pt", "the whole save");
    assert_eq!(kept(&rig).len(), 1);
}

#[test]
fn of_many_versions_the_first_the_largest_and_the_three_newest_stay() {
    let rig = Rig::local(1, json!({}));
    for size in [10, 90, 9, 8, 7, 6, 5] {
        for content in [vec![b'x'; size], Vec::new()] {
            rig.write(0, "state", content);
            rig.flush();
        }
    }
    assert_eq!(
        kept(&rig).iter().map(Vec::len).collect::<Vec<_>>(),
        [5, 6, 7, 10, 90]
    );
}

#[test]
fn file_or_folder_that_gives_way_to_another_kind_is_kept() {
    let rig = Rig::local(1, json!({}));
    for path in ["to-link", "to-folder", "to-file/inner", "to-twin"] {
        rig.write(0, path, path);
    }
    rig.flush();
    let out = rig.out(0);
    fs::remove_dir_all(out.join("to-file")).unwrap();
    ["to-link", "to-folder", "to-twin"]
        .iter()
        .for_each(|path| fs::remove_file(out.join(path)).unwrap());
    symlink("to-file", out.join("to-link")).unwrap();
    rig.write(0, "to-folder/x", "longer than the file that was here");
    rig.write(0, "to-file", "x");
    fs::hard_link(out.join("to-file"), out.join("to-twin")).unwrap();
    rig.flush();
    assert_eq!(
        kept(&rig),
        ["to-link", "to-folder", "to-file/inner", "to-twin"]
            .map(Vec::from)
            .into()
    );

    // The kept file now has the name that this one's folder needs.
    rig.write(0, "to-folder/x", "less");
    rig.flush();
    assert!(kept(&rig).contains(&b"longer than the file that was here"[..]));
}

#[test]
fn half_a_save_in_place_waits_until_it_is_closed() {
    for policy in [dormant(), live()] {
        let rig = Rig::local(1, json!({"policy": policy}));
        let _watch = rig.watch_past_first_pass();
        rig.write(0, "last.pt", "the good save");
        rig.flush();

        let mut saving = fs::File::create(rig.out(0).join("last.pt")).unwrap();
        saving.write_all(b"half").unwrap();
        rig.flush().says("kept in .nodeferry/incomplete/: last.pt");
        rig.assert_holds("last.pt", "the good save");
        rig.assert_holds(".nodeferry/incomplete/last.pt", "half");

        saving.write_all(b" and the rest").unwrap();
        drop(saving);
        rig.flush();
        rig.assert_holds("last.pt", "half and the rest");
        assert!(!rig.result(".nodeferry/incomplete").exists());
    }
}

#[test]
fn open_file_that_has_outgrown_the_good_save_does_not_destroy_it() {
    let rig = Rig::local(1, json!({}));
    rig.write(0, "buffer.pkl", "good");
    rig.flush();
    let mut saving = fs::File::create(rig.out(0).join("buffer.pkl")).unwrap();
    for part in ["the first half", ", and more"] {
        saving.write_all(part.as_bytes()).unwrap();
        rig.flush();
    }
    assert_eq!(kept(&rig), [b"good".to_vec()].into());
}

#[test]
fn log_that_is_truncated_while_it_is_open_flows_on() {
    let rig = Rig::local(1, json!({}));
    rig.write(0, "train.log", "a long first run");
    rig.flush();
    let mut log = fs::File::create(rig.out(0).join("train.log")).unwrap();
    log.write_all(b"again").unwrap();
    rig.flush();
    rig.assert_holds("train.log", "again");
    rig.assert_holds(".nodeferry/replaced/train.log", "a long first run");
}

#[test]
fn folder_whose_writer_has_only_paused_is_not_taken_for_quiet() {
    let rig = Rig::local(1, json!({"policy": policy("checkpoints", json!({}))}));
    rig.write(0, "ckpt_1/w.pt", "half");
    let saving = fs::File::options()
        .append(true)
        .open(rig.out(0).join("ckpt_1/w.pt"))
        .unwrap();
    // As on a node whose clock is behind.
    saving.set_modified(std::time::UNIX_EPOCH).unwrap();
    fs::File::open(rig.out(0).join("ckpt_1"))
        .unwrap()
        .set_modified(std::time::UNIX_EPOCH)
        .unwrap();
    rig.flush().says("kept in .nodeferry/incomplete/: ckpt_1");
    assert_eq!(rig.visible(), [""; 0]);
    drop(saving);
    rig.flush();
    assert_eq!(rig.visible(), ["ckpt_1"]);
}

#[test]
fn every_nodes_half_saved_or_shortened_conflict_is_kept() {
    let rig = Rig::local(2, json!({"policy": dormant()}));
    rig.write(0, "last.pt", "the owner's");
    rig.flush();
    rig.write(1, "last.pt", "the other's whole save");
    rig.flush();
    let mut saving = fs::File::create(rig.out(1).join("last.pt")).unwrap();
    saving.write_all(b"half").unwrap();
    rig.flush();
    drop(saving);
    rig.flush();
    let everywhere: BTreeSet<_> = files(&rig.result("")).into_values().collect();
    assert_eq!(
        everywhere,
        ["the owner's", "the other's whole save", "half"]
            .map(Vec::from)
            .into()
    );
}

#[test]
fn unfinished_folder_of_another_attempt_outlives_the_one_that_finishes() {
    let rig = Rig::local(1, json!({"policy": checkpoints()}));
    rig.write(0, "ckpt_1/weights", "the first attempt");
    rig.write(0, "ckpt_1/config", "the start");
    rig.flush();
    rig.write(0, "ckpt_1/config", "the start, and the end");
    rig.checkpoint(0, "ckpt_1", "weights");
    rig.flush();
    assert_eq!(
        names(&rig.result(".nodeferry/incomplete/ckpt_1")),
        ["weights"]
    );
    rig.assert_holds(".nodeferry/incomplete/ckpt_1/weights", "the first attempt");
}
