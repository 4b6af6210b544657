//! The tarball and the .deb, unpacked away from the sources.

use std::path::Path;

use coreglass_testkit::firmware::Board;
use coreglass_testkit::{checker, enclave, need, stdout_of};

use crate::support::Lab;

#[test]
fn both_packages_record_trace_hook_and_profile_a_guest() {
    let lab = Lab::with(&["work", "memory/objects"]);
    enclave::build(&lab, &need!(checker("sgx/include")));
    need!(Board::CortexM3.build_tasks("-DSCENE=1", &lab.path("app.elf")));
    let library = std::env::current_exe().unwrap().with_file_name("libnumap.so");
    lab.run(&format!("mkdir built; mv coreglass built; cp {} built", library.display()));
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../scripts/package");
    stdout_of(std::process::Command::new(script).args(["out", "built"].map(|name| lab.path(name))));
    lab.run("rm -r built; mkdir tar; tar -xf out/*.tar.gz -C tar --strip-components 1; dpkg-deb -x out/*.deb deb");
    lab.run("diff -r tar deb/usr && ln -s deb/usr/bin/coreglass .");
    assert!(lab.run("dpkg-deb -f out/*.deb Depends").starts_with("libc6 (>= 2."));

    let readme = include_str!("../../../../README.md")
        .split("```sh\n")
        .find(|block| block.starts_with("coreglass record"));
    let commands = readme.unwrap().split("```").next().unwrap();
    lab.write("xdg-open", "#!/bin/sh\n");
    for folder in ["tar", "deb/usr"] {
        let printed = lab.run(&format!("set -e; exec 2>&1; chmod +x xdg-open; PATH=$PWD/{folder}/bin:$PWD:$PATH\n{commands}rm coreglass.html"));
        assert!(printed.contains("calendar.py") && printed.contains("format"), "{printed}");
    }

    assert!(
        lab.record("--memory ./objects three 150")
            .report("--view memory")
            .names()
            .concat()
            .contains("heap: three")
    );
    assert_eq!(
        lab.trace("./work sweep 1 1").report("--view functions").value("sweep", "calls"),
        2000.0
    );
    assert_eq!(
        lab.record("--enclave ./app 'C 7*a'").report("--view enclave").value("ecall_a", "calls"),
        7.0
    );
    lab.run(&format!("./coreglass guest -q -- {} -kernel app.elf", need!(Board::CortexM3.qemu())));
    assert_eq!(lab.report("--view functions").value("a_leaf", "calls"), 4000.0);

    lab.write("user.c", "#include <numap.h>\nint main(void) { return numap_init(); }\n");
    lab.run("cc user.c $(PKG_CONFIG_PATH=tar/lib/pkgconfig pkg-config --cflags --libs numap) && LD_LIBRARY_PATH=tar/lib ./a.out");
    assert!(lab.run("zcat tar/share/man/man1/coreglass-diff.1.gz").contains(r"fail\-above"));
    let complete = "COMP_WORDS=(coreglass di); COMP_CWORD=1; _coreglass coreglass di coreglass; echo ${COMPREPLY[*]}";
    assert_eq!(
        lab.run(&format!(
            "bash -c '. tar/share/bash-completion/completions/coreglass; {complete}'"
        )),
        "diff\n"
    );
    assert!(lab.run("cat tar/share/doc/coreglass/copyright").contains("==== layout-rs"));
}
