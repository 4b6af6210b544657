//! Files that are cut, damaged, empty or foreign.

use crate::support::Lab;

#[test]
fn an_unusable_file_gets_one_clear_error() {
    let lab = Lab::with(&[]);
    lab.write("empty", "");
    lab.write("notes.txt", "these are not the samples you are looking for\n");
    lab.write("stub", "COREG");
    lab.write("future", b"COREGLAS\x63\0\0\0");
    lab.write("swapped", b"2ELIFREP\0\0\0\0\0\0\0\x68");
    lab.write("short.data", b"PERFILE2\x68\0\0\0\0\0\0\0");
    lab.write("huge.data", [&b"PERFILE2\x68\0\0\0\0\0\0\0"[..], &[0x7e; 88]].concat());
    lab.run("gzip -k notes.txt");
    for (file, cause) in [
        ("absent", "no such file"),
        (".", "a folder"),
        ("empty", "it is empty"),
        ("notes.txt", "neither a coreglass recording nor"),
        ("notes.txt.gz", "neither a coreglass recording nor"),
        ("/dev/zero", "neither a coreglass recording nor"),
        ("coreglass", "it is a program"),
        ("stub", "ends inside its header"),
        ("future", "format version is 99"),
        ("swapped", "big-endian"),
        ("short.data", "ends inside its header"),
        ("huge.data", "list of events"),
    ] {
        for command in ["report", "export --to folded -o out"] {
            let (status, errors) = lab.outcome(&format!("./coreglass {command} {file}"));
            assert!(
                status == Some(1)
                    && errors.lines().count() == 1
                    && errors.contains(file)
                    && errors.contains(cause),
                "{errors}"
            );
        }
    }
    assert!(!lab.path("out").exists());
}

#[test]
fn a_cut_or_damaged_recording_gives_what_can_be_saved() {
    let lab = Lab::with(&["shares"]);
    let whole = lab.record("-- ./shares 3000").report("").total("samples");
    let mut bytes = lab.read("coreglass.rec");
    let middle = bytes.len() / 2;
    lab.write("cut", &bytes[..middle + 3]);
    let cut = lab.report("cut");
    cut.assert_warns("the file is cut");
    assert!(cut.total("samples") < whole);

    bytes[middle] ^= 1;
    lab.write("damaged", bytes);
    let damaged = lab.report("damaged");
    damaged.assert_warns("damaged bytes");
    assert!(damaged.total("samples") > cut.total("samples") && !damaged.warns("incomplete"));
}

#[test]
fn gzip_and_pipes_read_like_the_plain_file() {
    let lab = Lab::with(&["shares"]);
    let plain = lab.record("-- ./shares 200").run("./coreglass report --view functions");
    assert_eq!(
        lab.run("gzip -k coreglass.rec && ./coreglass report coreglass.rec.gz --view functions"),
        plain
    );
    assert_eq!(lab.run("cat coreglass.rec.gz | ./coreglass report - --view functions"), plain);
    lab.run("head -c -20 coreglass.rec.gz > cut.gz");
    lab.report("cut.gz").assert_warns("gzip data is cut");
}
