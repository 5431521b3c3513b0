//! The `outernet` command.

fn main() -> std::process::ExitCode {
    outernet::run_command_line()
}
