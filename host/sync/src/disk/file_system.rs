//! The kinds of file system that need different care.

use std::os::fd::AsFd;

use rustix::fs::StatFs;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FileSystem {
    /// Every write passes through this kernel, so inotify and leases see it.
    Local,
    /// A container's own files. It is local, but a lease does not see a mapping whose descriptor is closed.
    Overlay,
    /// `/proc` and its like: content is made up as it is read, and sizes and times say nothing of it.
    Virtual,
    /// Other machines may write to it. Any kind that is not known counts as this.
    Shared,
}

impl FileSystem {
    pub(super) fn of(file: impl AsFd) -> Self {
        rustix::fs::fstatfs(file)
            .as_ref()
            .map_or(Self::Shared, Self::from)
    }
}

impl From<&StatFs> for FileSystem {
    fn from(statfs: &StatFs) -> Self {
        const EXT: u32 = 0xef53;
        const XFS: u32 = 0x5846_5342;
        const BTRFS: u32 = 0x9123_683e;
        const ZFS: u32 = 0x2fc1_2fc1;
        const F2FS: u32 = 0xf2f5_2010;
        const BCACHEFS: u32 = 0xca45_1a4e;
        const TMPFS: u32 = 0x0102_1994;
        const RAMFS: u32 = 0x8584_58f6;
        const OVERLAY: u32 = 0x794c_7630;
        const PROC: u32 = 0x9fa0;
        const SYSFS: u32 = 0x6265_6572;
        const CGROUP: u32 = 0x0027_e0eb;
        const CGROUP2: u32 = 0x6367_7270;
        const DEBUGFS: u32 = 0x6462_6720;
        const TRACEFS: u32 = 0x7472_6163;
        match statfs.f_type as u32 {
            EXT | XFS | BTRFS | ZFS | F2FS | BCACHEFS | TMPFS | RAMFS => Self::Local,
            OVERLAY => Self::Overlay,
            PROC | SYSFS | CGROUP | CGROUP2 | DEBUGFS | TRACEFS => Self::Virtual,
            _ => Self::Shared,
        }
    }
}
