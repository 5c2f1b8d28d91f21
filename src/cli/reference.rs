//! What is generated from the command line's definition: completions and the manual page.

use std::io::Write;

use anyhow::Result;
use clap::CommandFactory;

use super::Cli;

pub fn completions(shell: clap_complete::Shell) -> Result<u8> {
    // Through a buffer, because the generator panics when its output is closed.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "agbox", &mut script);
    Ok(std::io::stdout().write_all(&script).map(|()| 0)?)
}

/// With a directory, a page for each command; without, the main page on stdout.
pub fn manual(dir: Option<&camino::Utf8Path>) -> Result<u8> {
    match dir {
        Some(dir) => std::fs::create_dir_all(dir)
            .and_then(|()| clap_mangen::generate_to(Cli::command(), dir))?,
        None => clap_mangen::Man::new(Cli::command()).render(&mut std::io::stdout())?,
    }
    Ok(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/commands.md");
    const HEADING: &str = "# Commands\n\nThis page is generated from `--help`. After changing the command line, run\n\
                           `UPDATE_DOCS=1 cargo test --lib reference`.\n";

    fn describe(command: &mut clap::Command, page: &mut String) {
        let help = command.render_long_help().to_string();
        let help: Vec<_> = help.lines().map(str::trim_end).collect();
        let name = command.get_bin_name().unwrap_or("agbox");
        page.push_str(&format!("\n## {name}\n\n```text\n{}\n```\n", help.join("\n")));
        for sub in command.get_subcommands_mut().filter(|sub| sub.get_name() != "help") {
            describe(sub, page);
        }
    }

    #[test]
    fn the_command_reference_is_up_to_date() {
        let mut command = Cli::command().term_width(100);
        command.build();
        let mut page = HEADING.to_owned();
        describe(&mut command, &mut page);
        if std::env::var_os("UPDATE_DOCS").is_some() {
            std::fs::write(PAGE, &page).unwrap();
        }
        assert!(std::fs::read_to_string(PAGE).unwrap() == page, "{PAGE} is stale: {HEADING}");
    }
}
