//! agbox's own executable, made runnable in a box whatever the box's root holds.

use std::ffi::{CStr, c_int, c_void};

use anyhow::{Context, Result};
use camino::Utf8PathBuf;
use nix::libc;

use super::{OWN_DIR, host_system};
use crate::engine::Root;
use crate::engine::layout::Layout;
use crate::error::Hint;

pub struct Program {
    executable: Utf8PathBuf,
    /// The loader and libraries to bring along; none if the box has them or there are none.
    libraries: Vec<Library>,
}

struct Library {
    /// As the loader found it, so its last part is the name that the executable asks for.
    path: Utf8PathBuf,
    is_loader: bool,
}

impl Library {
    fn in_box(&self) -> String {
        format!("{OWN_DIR}/lib/{}", self.path.file_name().unwrap_or_default())
    }
}

impl Program {
    pub fn current(root: &Root) -> Result<Self> {
        let executable = camino::Utf8Path::new("/proc/self/exe")
            .canonicalize_utf8()
            .context("cannot find agbox's own executable, which is the box's init")
            .hint("if it was just replaced, run the command again")?;
        let mut libraries = loaded_libraries();
        if *root == Root::HostSystem && libraries.iter().all(|lib| host_system::covers(&lib.path)) {
            libraries.clear();
        }
        Ok(Self { executable, libraries })
    }

    pub fn mount(&self, layout: &mut Layout) {
        layout.add_read_only(&self.executable, format!("{OWN_DIR}/agbox"));
        for library in &self.libraries {
            layout.add_read_only(&library.path, library.in_box());
        }
    }

    /// The command line that runs agbox in the box.
    pub fn command(&self, arguments: &[&str]) -> Vec<String> {
        let loader = self.libraries.iter().find(|library| library.is_loader);
        let through_loader = loader
            .map(|loader| [loader.in_box(), "--library-path".into(), format!("{OWN_DIR}/lib")]);
        let own = [format!("{OWN_DIR}/agbox")];
        let arguments = arguments.iter().map(ToString::to_string);
        through_loader.into_iter().flatten().chain(own).chain(arguments).collect()
    }
}

/// `/proc/self/maps` would give the files' real names, and not the ones that the loader looks for.
#[allow(unsafe_code)]
fn loaded_libraries() -> Vec<Library> {
    unsafe extern "C" fn note(info: *mut libc::dl_phdr_info, _: usize, list: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid record with a terminated name, and the list given below.
        let (name, is_loader, list) = unsafe {
            let is_loader = (*info).dlpi_addr == libc::getauxval(libc::AT_BASE);
            (CStr::from_ptr((*info).dlpi_name), is_loader, &mut *list.cast::<Vec<Library>>())
        };
        let path = Utf8PathBuf::from(name.to_string_lossy().into_owned());
        // The executable and the kernel's own object have no path, or one in `/proc`.
        if path.is_absolute() && !path.starts_with("/proc") {
            list.push(Library { path, is_loader });
        }
        0
    }
    let mut list = Vec::<Library>::new();
    // SAFETY: `note` uses the pointer only during this call.
    unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut list).cast()) };
    list
}

#[cfg(all(test, not(target_feature = "crt-static")))]
mod tests {
    use super::*;

    #[test]
    fn an_image_gets_the_loader_and_the_c_library() {
        let program = Program::current(&Root::Image("any".to_owned())).unwrap();
        let command = program.command(&["--flag"]);
        assert!(command[0].starts_with("/.agbox/lib/ld"), "{command:?}");
        assert_eq!(command[1..], ["--library-path", "/.agbox/lib", "/.agbox/agbox", "--flag"]);
        assert!(program.libraries.iter().all(|library| library.path.is_file()));
    }
}
