//! EDL files, right and wrong.
#![allow(clippy::unwrap_used)]

use coreglass_enclave::edl::{Setup, read};
use coreglass_model::interface::Interface;
use coreglass_testkit::{Scratch, damage, seeded};
use proptest::prelude::*;

const FULL: &str = r#"/* A comment with enclave { and "quotes". */
#define BUFFER(name) [in, size=name##_size] const void *name, size_t name##_size
#define LEVEL 2
enclave {
    include "types.h"
    struct pair { int a; [size=a] char *b; };
    enum colour { RED = 1, GREEN };
    trusted {
        include "inside.h"
        public int seal(BUFFER(data), [user_check] struct pair *out); // the first
#if LEVEL > 1 && !defined(SMALL)
        void nested([in] int grid[4][4]) \
            transition_using_threads;
#elif LEVEL
        void small(void);
#else
#error It's not possible
#endif
    };
    untrusted {
        [cdecl, dllimport] unsigned long *report() allow(nested, seal) propagate_errno;
    };
};
"#;

/// The first file is the one that is read.
fn parse(files: &[(&str, &[u8])], defines: &[&str]) -> Result<Interface, String> {
    let scratch = Scratch::default();
    std::fs::create_dir(scratch.path("sdk")).unwrap();
    files.iter().for_each(|(name, text)| std::fs::write(scratch.path(name), text).unwrap());
    let setup = Setup {
        search_paths: vec![scratch.path("sdk")],
        defines: defines.iter().map(|&define| define.into()).collect(),
    };
    let relative = |text: String| text.replace(scratch.path("").to_str().unwrap(), "");
    let mut interface =
        read(&scratch.path(files[0].0), &setup).map_err(|error| relative(error.to_string()))?;
    interface.path.clear();
    interface
        .ecalls
        .iter_mut()
        .chain(&mut interface.ocalls)
        .for_each(|function| function.place = relative(function.place.clone()));
    Ok(interface)
}

fn ecalls(interface: Result<Interface, String>) -> String {
    Vec::from_iter(interface.unwrap().ecalls.into_iter().map(|ecall| ecall.name)).join(" ")
}

#[test]
fn every_part_of_the_language_is_read() {
    let interface = parse(&[("a.edl", FULL.as_bytes())], &[]).unwrap();
    let ([seal, nested], [report]) = (&interface.ecalls[..], &interface.ocalls[..]) else {
        panic!("{interface:?}")
    };
    assert_eq!(
        seal.signature,
        "int seal([in, size=data_size] const void *data, size_t data_size, [user_check] struct pair *out)"
    );
    assert_eq!((&seal.place[..], &seal.unchecked[..]), ("a.edl:10", &["out".to_owned()][..]));
    assert!(seal.is_public && !nested.is_public && nested.is_switchless());
    assert_eq!(report.allowed, ["nested", "seal"]);
    assert_eq!(interface.definitions[1], "struct pair { int a; [size=a] char *b; };");
    assert_eq!(ecalls(parse(&[("a.edl", FULL.as_bytes())], &["SMALL"])), "seal small");
}

#[test]
fn a_file_reads_the_same_however_it_is_saved() {
    let (clean, windows) = (
        parse(&[("a.edl", FULL.as_bytes())], &[]).unwrap(),
        format!("\u{feff}{}", FULL.replace('\n', " \r\n")),
    );
    let utf16 = |unit: fn(u16) -> [u8; 2]| Vec::from_iter(windows.encode_utf16().flat_map(unit));
    let latin = [b"/* gr\xf6\xdfe */", FULL.trim_end().as_bytes()].concat();
    for text in [
        windows.clone().into(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
        FULL.replace('\n', "\r").into(),
        latin,
    ] {
        assert_eq!(parse(&[("a.edl", &text)], &[]).as_ref(), Ok(&clean));
    }
}

#[test]
fn a_files_own_functions_come_first_and_none_twice() {
    let files: [(&str, &[u8]); 4] = [
        ("a.edl", br#"enclave { from "b.edl" import d2, b2; from "c.edl" import *; trusted { public void a(); }; };"#),
        ("b.edl", br#"enclave { from "d.edl" import *; trusted { void b1(); void b2(); }; };"#),
        ("c.edl", br#"enclave { import "d.edl"; trusted { void c(); }; };"#),
        ("sdk/d.edl", b"enclave { trusted { void d1(); void d2(); }; }"),
    ];
    assert_eq!(ecalls(parse(&files, &[])), "a b2 d2 c d1");
}

#[test]
fn an_error_names_file_line_and_cause() {
    let doubling =
        String::from_iter((0..40).map(|level| format!("#define M{level} M{0} M{0}\n", level + 1)))
            + "M0";
    for (text, error) in [
        ("", "b.edl:1: expected \"enclave\" but the file ends"),
        (
            "enclave { trusted {\nvoid f()\nvoid g(); }; };",
            "b.edl:2: expected \";\" but found \"void\"",
        ),
        ("enclave { trusted {\nvoid f([inn] int *p); }; };", "b.edl:2: inn is not an attribute"),
        ("enclave { untrusted {\npublic void f(); }; };", "b.edl:2: only an ecall can be public"),
        ("enclave { trusted {\nvoid own(); }; };", "b.edl:2: own is also declared at a.edl:1"),
        ("e\0n\0c\0", "b.edl:1: this line is not UTF-8 text; save the file as UTF-8"),
        ("\n/* open", "b.edl:2: this comment is never closed"),
        ("\n#ifdef A\n", "b.edl:2: this #if has no #endif"),
        ("#if 1 +\n#endif", "b.edl:1: the condition of this #if cannot be read"),
        ("#include \"b.edl\"", "b.edl:1: #include goes round in a cycle, or more than 64 deep"),
        (
            "enclave {\nfrom \"c.edl\" import *; };",
            "b.edl:2: c.edl is not found; name its folder with -I",
        ),
        (
            "enclave {\nfrom \"a.edl\" import *; };",
            "b.edl:2: the imports form a cycle: a.edl imports b.edl imports a.edl",
        ),
        ("enclave {\nfrom \"d.edl\" import f; };", "b.edl:2: d.edl declares no f"),
        (&doubling, "b.edl:41: it comes to more than two million tokens"),
        (&" ".repeat(5 << 20), "b.edl: it is larger than 4 MiB"),
    ] {
        let top = br#"enclave { from "b.edl" import *; trusted { public void own(); }; };"#;
        assert_eq!(
            parse(&[("a.edl", top), ("b.edl", text.as_bytes()), ("d.edl", b"enclave {};")], &[]),
            Err(error.into())
        );
    }
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn a_damaged_file_is_read_or_refused_at_a_line(wound: (u8, u32, u8)) {
        let mut text = FULL.as_bytes().to_vec();
        damage(&mut text, wound);
        if let Err(error) = parse(&[("a.edl", &text)], &[]) {
            prop_assert!(error.split(':').nth(1).unwrap().parse::<u32>().is_ok(), "{error}");
        }
    }
}
