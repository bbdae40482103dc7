//! Tells when a machine, a container or a mount is no longer the one that an earlier pass saw.

use std::path::Path;
use std::sync::LazyLock;

use rustix::fs::{AtFlags, CWD, FileType, Statx, StatxFlags};

use crate::Stamp;
use crate::incarnation::Incarnation;

static BOOT: LazyLock<Stamp> = LazyLock::new(|| {
    Stamp::of(&std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default())
});

/// A new container has a new first process, or in a pod that shares processes at least a new root.
static MACHINE: LazyLock<Stamp> = LazyLock::new(|| {
    const START_TIME: usize = 19;
    let first_process = std::fs::read_to_string("/proc/1/stat").unwrap_or_default();
    let fields = first_process.rsplit(')').next().unwrap_or_default();
    let started = fields
        .split_whitespace()
        .nth(START_TIME)
        .unwrap_or_default();
    let root = statx(Path::new("/"))
        .and_then(|root| birth(&root))
        .unwrap_or_default();
    BOOT.with(Stamp::of(started.as_bytes()).0).with(root.0)
});

impl Incarnation {
    pub(super) fn of(path: &Path) -> Self {
        Self {
            machine: *MACHINE,
            folder: statx(path).and_then(|found| birth(&found)),
            is_on_root_mount: mount(path) == mount(Path::new("/")),
        }
    }
}

/// Changes when the file system of `path` is mounted again, as it is after a power cut. Until then,
/// a read gives what was written, whether or not that has reached the disk.
pub(super) fn mount(path: &Path) -> Stamp {
    match path.ancestors().find_map(statx) {
        Some(found) => BOOT.with(found.stx_mnt_id),
        None => *BOOT,
    }
}

fn statx(path: &Path) -> Option<Statx> {
    // From Linux 6.8 on, this asks for a mount's id that is never used again.
    const MNT_ID_UNIQUE: StatxFlags = StatxFlags::from_bits_retain(0x4000);
    let wanted =
        StatxFlags::TYPE | StatxFlags::INO | StatxFlags::BTIME | StatxFlags::MNT_ID | MNT_ID_UNIQUE;
    rustix::fs::statx(CWD, path, AtFlags::empty(), wanted).ok()
}

/// Identifies a folder. An inode number alone would not, since it is used again.
fn birth(found: &Statx) -> Option<Stamp> {
    let is_known = StatxFlags::from_bits_retain(found.stx_mask).contains(StatxFlags::BTIME);
    let is_folder = FileType::from_raw_mode(found.stx_mode.into()).is_dir();
    let born = Stamp(found.stx_btime.tv_sec.cast_unsigned()).with(found.stx_btime.tv_nsec.into());
    (is_known && is_folder).then(|| born.with(found.stx_ino))
}
