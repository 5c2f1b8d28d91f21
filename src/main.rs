use std::process::ExitCode;

fn main() -> ExitCode {
    agbox::cli::main()
}
