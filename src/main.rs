use std::process::ExitCode;

fn main() -> ExitCode {
    agbox::engine::in_box_main().unwrap_or_else(agbox::cli::main)
}
