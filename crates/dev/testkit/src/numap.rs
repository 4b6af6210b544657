//! Builds a C program against libnumap, as its documentation says to.

use std::path::{Path, PathBuf};

use crate::{Scratch, installed, stdout_of};

/// Installs the library that was built with this test, and builds `numap_user` through pkg-config.
pub fn build_user(scratch: &Scratch) -> Result<PathBuf, String> {
    let library = std::env::current_exe().unwrap().with_file_name("libnumap.so");
    let library = crate::existing(library, "cargo test --workspace builds it")?;
    let install = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../scripts/install-libnumap");
    stdout_of(scratch.command(install).arg("prefix").arg(library));
    let mut config = scratch.command(installed("pkg-config")?);
    config.env("PKG_CONFIG_PATH", scratch.path("prefix/lib/pkgconfig"));
    let flags = stdout_of(config.args(["--cflags", "--libs", "numap"]));
    let search = format!("-Wl,--no-as-needed,-rpath,{}", scratch.path("prefix/lib").display());
    let flags = Vec::from_iter([&*search].into_iter().chain(flags.split_whitespace()));
    Ok(scratch.build("memory/numap_user", &flags))
}
