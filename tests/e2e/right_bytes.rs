//! A copy has its source's bytes, also where sizes, times and names mislead.

use std::fs;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::harness::{Namespace, Pod, Run, Sandbox, noise, wait_until};
use crate::minio::files;

/// Waits until a file's stamp is old enough to be trusted.
fn let_age(path: &std::path::Path) {
    let modified = fs::metadata(path).unwrap().modified().unwrap();
    wait_until("the file has aged", || {
        modified
            .elapsed()
            .is_ok_and(|age| age > Duration::from_millis(1200))
    });
}

/// Runs `work` while another thread repeats `step` with a rising count.
fn beside(mut step: impl FnMut(u32) + Send, work: impl FnOnce()) {
    let stop = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            (0..)
                .take_while(|_| !stop.load(Ordering::Relaxed))
                .for_each(&mut step)
        });
        let worked = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        stop.store(true, Ordering::Relaxed);
        worked.unwrap();
    });
}

/// Commits ext4's journal, as its timer would, and then stops the file system dead.
const POWER_CUT: &str = "
import fcntl, os, struct
with open('disk/other', 'w') as file:
    os.fsync(file.fileno())
    fcntl.ioctl(file, 0x8004587D, struct.pack('I', 2))
";

#[test]
#[ignore = "needs root, to mount a disk image"]
fn power_cut_leaves_old_or_new_and_the_next_sync_mends_the_rest() {
    let sandbox = Sandbox::new();
    let old = noise("old", 12 << 20);
    let new = [&old[..6 << 20], &noise("new", 6 << 20)].concat();
    sandbox.write("first/changed.pt", &old);
    sandbox.write("second/changed.pt", &new);
    sandbox.write("second/added.pt", noise("added", 12 << 20));
    sandbox.write("second/small", "small");
    // In a mount namespace, so that the mount ends with the script.
    let script = r#"
        set -e
        truncate -s 200M image && mkfs.ext4 -q image && mkdir disk source && mount -o loop image disk
        cp first/* source && "$0" sync source disk/copy --fsync
        cp second/* source && sleep 1.2 && "$0" sync source disk/copy
        python3 -c "$1" && umount disk && mount -o loop image disk
        cp -r disk/copy after-cut && "$0" sync source disk/copy && cp -r disk/copy mended"#;
    let mut unshare = sandbox.program("unshare");
    unshare.env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
    unshare
        .args(["--mount", "sh", "-c", script, Sandbox::BINARY, POWER_CUT])
        .run()
        .ok();

    let after_cut = files(&sandbox.path("after-cut"));
    assert!([&old, &new].contains(&&after_cut["changed.pt"]));
    assert!(
        after_cut != files(&sandbox.path("second")),
        "the cut did no harm, and so proves nothing"
    );
    assert!(files(&sandbox.path("mended")) == files(&sandbox.path("second")));
}

#[test]
fn hard_link_that_is_repointed_lends_its_bytes_to_no_other_file() {
    let sandbox = Sandbox::new();
    (0..600).for_each(|number| _ = sandbox.write(format!("out/data/{number}"), "x"));
    let save = |step| {
        let next = sandbox.write("out/next", format!("model_{step}"));
        fs::hard_link(&next, sandbox.path(format!("out/model_{step}"))).unwrap();
        fs::rename(next, sandbox.path("out/latest")).unwrap();
        std::thread::sleep(Duration::from_millis(15));
    };
    beside(save, || {
        for copy in (0..6).map(|number| format!("copy{number}")) {
            sandbox
                .run(&["sync", "out", &copy, "--exclude", "next"])
                .ok();
            for (name, content) in files(&sandbox.path(copy))
                .iter()
                .filter(|(name, _)| name.starts_with("model_"))
            {
                assert_eq!(String::from_utf8_lossy(content), *name);
            }
        }
    });
}

/// Maps a file and closes its descriptor, as PyTorch does. Then writes each digit that `order` asks for.
const MAPPER: &str = "
import ctypes, os, time
libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_void_p
os.makedirs('out')
file = os.open('out/array', os.O_RDWR | os.O_CREAT)
os.ftruncate(file, 1)
memory = libc.mmap(None, 1, 3, 1, file, 0)
os.close(file)
for digit in b'12':
    while not os.path.exists(f'order{digit - 48}'):
        time.sleep(0.01)
    ctypes.memset(memory, digit, 1)
    time.sleep(1.2)
    open(f'done{digit - 48}', 'w').close()
time.sleep(600)
";

#[test]
fn mapped_file_that_is_written_again_is_copied_again() {
    let sandbox = Sandbox::new();
    let _mapper = Command::new("python3")
        .args(["-c", MAPPER])
        .current_dir(sandbox.path(""))
        .start();
    for digit in ["1", "2"] {
        sandbox.write(format!("order{digit}"), "");
        wait_until("it is written", || {
            sandbox.path(format!("done{digit}")).exists()
        });
        sandbox.run(&["sync", "out", "copy"]).ok();
        assert_eq!(sandbox.read("copy/array"), digit);
    }
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn mapped_file_in_a_container_is_copied_again() {
    let namespace = Namespace::new();
    let command = serde_json::json!(["/usr/bin/python3", "-c", MAPPER]);
    let pod = Pod::with_machine_programs("mapper").container("command", command);
    namespace.start([pod.container("workingDir", "/tmp".into())]);
    let sandbox = namespace.sandbox();
    for digit in ["1", "2"] {
        let script =
            format!("cd /tmp; touch order{digit}; until [ -e done{digit} ]; do sleep 0.1; done");
        namespace.shell("mapper", &script).ok();
        sandbox.run(&["sync", "mapper:/tmp/out", "copy"]).ok();
        assert_eq!(sandbox.read("copy/array"), digit);
    }
}

#[test]
fn files_of_proc_and_sys_arrive_with_their_content() {
    let sandbox = Sandbox::with_local_nodes(1, "");
    for path in ["/proc/version", "/sys/devices/system/cpu/possible"] {
        sandbox
            .run(&["cp", &format!("local-1:{path}"), "copy"])
            .ok();
        assert_eq!(sandbox.read("copy"), fs::read_to_string(path).unwrap());
    }
}

#[test]
fn folder_that_is_renamed_during_a_flush_arrives() {
    let sandbox = Sandbox::with_local_nodes(
        1,
        "sync: {job: {from: '*:out', to: results, bandwidth: 2M}}",
    );
    let out = sandbox.node_home("local-1").join("out");
    // More large files than there are relays, so that the last is opened late.
    for shard in 0..5 {
        sandbox.write(
            out.join(format!("a-{shard}")),
            noise(&shard.to_string(), if shard < 4 { 1 << 20 } else { 1 }),
        );
    }
    (0..200).for_each(|number| _ = sandbox.write(out.join(format!("saving/{number}")), "w"));
    let_age(&out.join("saving"));

    let flush = sandbox.command(&["flush"]).start();
    wait_until("the pass is under way", || {
        sandbox.path("results/.nodeferry").exists()
    });
    fs::rename(out.join("saving"), out.join("saved")).unwrap();
    flush.wait().ok();
    assert_eq!(files(&sandbox.path("results/saved")).len(), 200);
}

#[test]
fn flush_beside_a_folder_that_keeps_moving_brings_it_home_or_fails() {
    let sandbox = Sandbox::with_local_nodes(1, "sync: {job: {from: '*:out', to: results}}");
    let out = sandbox.node_home("local-1").join("out");
    (0..300).for_each(|number| _ = sandbox.write(out.join(format!("middle/{number}/x")), "x"));
    (0..20).for_each(|number| _ = sandbox.write(out.join(format!("a/run/{number}")), "w"));
    fs::create_dir(out.join("z")).unwrap();
    let shuttle = |count: u32| {
        let [from, to] = if count.is_multiple_of(2) {
            ["a/run", "z/run"]
        } else {
            ["z/run", "a/run"]
        };
        fs::rename(out.join(from), out.join(to)).unwrap();
        std::thread::sleep(Duration::from_millis((7 * count % 40).into()));
    };
    beside(shuttle, || {
        for _ in 0..5 {
            let _ = fs::remove_dir_all(sandbox.path("results"));
            if sandbox.run(&["flush"]).code == Some(0) {
                let is_home = |number| {
                    ["a", "z"]
                        .iter()
                        .any(|top| sandbox.path(format!("results/{top}/run/{number}")).exists())
                };
                assert!((0..20).all(is_home));
            }
        }
    });
}
