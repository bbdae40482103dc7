//! Where a plugin was when it trapped.

use nodeferry_base::text::printable_within;
use wasmtime::WasmBacktrace;

/// Parts of the names of the functions that lie between a panic and its trap.
const PANIC_MACHINERY: [&str; 6] = [
    "panicking::",
    "__rust",
    "rust_panic",
    "abort",
    "unwrap_failed",
    "expect_failed",
];

/// A line for each frame, innermost first. Empty if the component was stripped of its names.
pub(super) fn of(error: &wasmtime::Error) -> String {
    let frames = error
        .downcast_ref::<WasmBacktrace>()
        .map_or(&[][..], WasmBacktrace::frames);
    let names = frames.iter().filter_map(|frame| frame.func_name());
    // Cut first: the demangler runs outside the sandbox.
    let names = names.map(|name| {
        format!(
            "{:#}",
            rustc_demangle::demangle(&printable_within(name, 1024))
        )
    });
    let mut own = names
        .skip_while(|name| PANIC_MACHINERY.iter().any(|part| name.contains(part)))
        .peekable();
    let title = if own.peek().is_some() {
        "\nbacktrace:"
    } else {
        ""
    };
    let lines = own
        .enumerate()
        .map(|(depth, name)| format!("\n{depth:>3}: {}", printable_within(&name, 240)));
    title.to_owned() + &lines.collect::<String>()
}
