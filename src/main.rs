fn main() -> std::process::ExitCode {
    slacktide::cli::main()
}
