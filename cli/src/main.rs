fn main() -> std::process::ExitCode {
    pagewake_cli::run(std::env::args_os())
}
