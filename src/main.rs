//! The `crawlgate` command.

fn main() -> std::process::ExitCode {
    crawlgate::cli::main()
}
