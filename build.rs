//! Lists `manifests/*.toml` for the binary to embed, so that a new harness needs no code.

use std::error::Error;
use std::path::Path;
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=manifests");
    let mut rows = Vec::new();
    for entry in fs::read_dir("manifests")? {
        let file = entry?.file_name().to_string_lossy().into_owned();
        if let Some(name) = file.strip_suffix(".toml") {
            let path = format!(r#"concat!(env!("CARGO_MANIFEST_DIR"), "/manifests/{file}")"#);
            rows.push(format!("({name:?}, include_str!({path}))"));
        }
    }
    rows.sort();
    let table = format!("const BUILT_IN: &[(&str, &str)] = &[{}];", rows.join(", "));
    fs::write(Path::new(&env::var("OUT_DIR")?).join("built_in_manifests.rs"), table)?;
    Ok(())
}
