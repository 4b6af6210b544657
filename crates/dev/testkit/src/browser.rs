//! Opens a page in Chromium.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{checker, installed, stdout_of};

/// Chromium, and what drives it.
pub struct Browser {
    node: PathBuf,
    chromium: PathBuf,
    modules: PathBuf,
}

impl Browser {
    /// Finds it, or says what is missing.
    pub fn find() -> Result<Self, String> {
        Ok(Self {
            node: installed("node")?,
            chromium: checker("bin/chromium")?,
            modules: checker("node-tools/node_modules")?,
        })
    }

    /// Takes these steps in the page, and gives the JSON that `browser.js` prints.
    pub fn visit(&self, page: &Path, steps: &[&str]) -> String {
        let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("browser.js");
        stdout_of(
            Command::new(&self.node)
                .env("NODE_PATH", &self.modules)
                .args([&script, &self.chromium])
                .arg(page)
                .args(steps),
        )
    }
}
