//! The `crawlgate` command.

/// A request makes some forty short-lived allocations, on which glibc's allocator spends a tenth of
/// the proxy's time.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    crawlgate::cli::main()
}
