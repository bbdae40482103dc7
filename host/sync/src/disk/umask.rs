//! The mode that a new file gets when its source gives none.

use std::sync::LazyLock;

/// Asking the kernel for the umask would change it for a moment under every other thread.
static UMASK: LazyLock<u32> = LazyLock::new(|| {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let umask = status.lines().find_map(|line| line.strip_prefix("Umask:"));
    umask
        .and_then(|umask| u32::from_str_radix(umask.trim(), 8).ok())
        .unwrap_or(0o022)
});

/// Returns what the umask leaves of a new folder's or file's mode.
pub fn default_mode(is_folder: bool) -> u32 {
    let widest = if is_folder { 0o777 } else { 0o666 };
    widest & !*UMASK
}
