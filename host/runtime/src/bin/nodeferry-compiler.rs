//! The compiler on its own, for this crate's tests. The `nodeferry` program is its own compiler.

fn main() -> std::process::ExitCode {
    nodeferry_runtime::Compiler::serve()
}
