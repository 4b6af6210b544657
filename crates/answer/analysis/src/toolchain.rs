//! What made some code, so that advice can be for its language, and whether it is the user's own.

use coreglass_model::event::{ModuleKind, Toolchain};
use coreglass_model::order::ordered_set;
use coreglass_model::stacks::Frame;
use coreglass_model::text::base_name;

use crate::catalog::{Address, Catalog};

/// How the file of each runtime's code generator is named.
const RUNTIMES: [(&str, Toolchain); 4] = [
    ("libjvm.", Toolchain::Java),
    ("libnode.", Toolchain::Node),
    ("node.", Toolchain::Node),
    ("nodejs.", Toolchain::Node),
];

/// Where the system's libraries are, and the source of languages' own.
const SYSTEM_FOLDERS: [&str; 7] =
    ["/lib", "/usr/lib", "/usr/include/", "/usr/local/go/", "/usr/share/go", "/rustc/", "library/"];

impl Catalog {
    /// A test of whether a frame is in neither the kernel, a system library nor a language's own.
    pub fn own_code(&self) -> impl Fn(&Frame) -> bool {
        let is_system = |path: &str| SYSTEM_FOLDERS.iter().any(|folder| path.starts_with(folder));
        let own = self.modules.values().filter(|module| {
            match module.kind() {
                ModuleKind::Jit => true,
                // The standard library and installed packages, wherever the interpreter is.
                _ if module.path.contains("/lib/python3")
                    || module.path.starts_with("<frozen ") =>
                {
                    false
                }
                ModuleKind::Script => true,
                _ => {
                    module.path.starts_with('/')
                        && !is_system(&module.path)
                        && !module.is_interpreter
                }
            }
        });
        let own = ordered_set(own.map(|module| base_name(&module.path)));
        move |frame| {
            frame.module.is_some_and(|name| own.contains(name)) && !is_system(frame.line.file)
        }
    }

    pub(crate) fn toolchain(&self, at: Address) -> Toolchain {
        let Some(module) = self.modules.get(&at.module) else { return Toolchain::Unknown };
        if module.kind() == ModuleKind::Jit {
            return self.runtime();
        }
        // One program may be in several languages.
        let ending = self.lines.at(at).1.file.rsplit_once('.').map(|(_, ending)| ending);
        match (ending, module.toolchain()) {
            (Some("rs"), _) => Toolchain::Rust,
            (Some("go"), _) => Toolchain::Go,
            (Some("c" | "cc" | "cpp"), Toolchain::Rust | Toolchain::Go) => Toolchain::Unknown,
            (_, toolchain) => toolchain,
        }
    }

    /// The runtime that generates code, if the recording has just one that is known.
    fn runtime(&self) -> Toolchain {
        let names = self.modules.values().map(|module| format!("{}.", base_name(&module.path)));
        let found = names
            .filter_map(|name| RUNTIMES.into_iter().find(|(start, _)| name.starts_with(start)));
        let found = ordered_set(found.map(|(_, runtime)| runtime));
        found.first().copied().filter(|_| found.len() == 1).unwrap_or(Toolchain::Unknown)
    }
}
