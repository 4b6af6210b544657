//! Process Watch's command line and output, and what bad input does.

use crate::support::Lab;

fn words(line: &str) -> Vec<&str> {
    line.split_whitespace().collect()
}

#[cfg(target_arch = "x86_64")]
#[test]
fn the_table_has_process_watchs_layout() {
    let lab = Lab::with(&["loops"]);
    lab.run("ln -s coreglass processwatch");
    let table = |flags: &str| {
        lab.watch_with(&format!("./processwatch -i 100 {flags}"), "exec ./loops fma 300").0
    };
    let text = table("");
    let lines = Vec::from_iter(text.lines());
    let header =
        "PID      NAME             SSE      AVX      AVX2     AVX512   AMX_TILE %TOTAL   TOTAL   ";
    assert_eq!(lines[..2], ["", header]);
    assert!(
        lines[2].starts_with("ALL      ALL              0.") && lines[2].contains(" 100.00   ")
    );
    assert!(lines[3].len() == header.len() && words(lines[3])[1] == "loops", "{text}");
    assert!(
        table("--ext").contains(" BASE     AVX512EV AVX512VE AMX_BF16 AMX_INT8 AMX_TILE %TOTAL")
    );
    let debug = table("-d -b no.btf");
    assert!(debug.contains(" %ERROR   %RINGBUF %TOTAL") && debug.contains(" N/A "), "{debug}");

    let chosen = table("-f vfma --filter DataXfer -f logical");
    let figures = words(chosen.lines().nth(3).unwrap());
    for (figure, expected) in figures[2..5].iter().zip([40.0, 20.0, 20.0]) {
        assert!((figure.parse::<f64>().unwrap() - expected).abs() < 3.0, "{chosen}");
    }
}

#[test]
fn perfspects_call_gives_a_block_of_csv_for_each_interval() {
    let lab = Lab::with(&["loops"]);
    lab.run("ln -s coreglass processwatch");
    let text = lab.run(
        "./loops fma 60000 > /dev/null & ./processwatch -c -a '' '-s 1000000' '-i 0.3' '-n 3' \"-p $!\"; kill $!",
    );
    let listed = lab.run("./processwatch -l");
    let (title, names) = listed.split_once('\n').unwrap();
    assert_eq!(title, "Listing all available categories:");
    let (header, rest) = text.split_once('\n').unwrap();
    assert_eq!(header, format!("interval,pid,name,{}", names.trim().replace('\n', ",")));
    let blocks = Vec::from_iter(rest.split_terminator("\n\n"));
    assert_eq!(blocks.len(), 3, "{text}");
    for (number, block) in blocks.into_iter().enumerate() {
        let (all, process) = block.split_once('\n').unwrap();
        let figures = all.strip_prefix(&format!("{number},ALL,ALL,")).unwrap().split(',');
        assert!(
            (figures.map(|figure| figure.parse::<f64>().unwrap()).sum::<f64>() - 100.0).abs()
                < 0.01
        );
        assert!(process.contains(",loops,0.000000,") || super::ARM, "{process}");
    }
    assert!(lab.run("./processwatch -v").starts_with("Version: "));
}

#[test]
fn a_hostile_name_stays_text() {
    let lab = Lab::with(&["threads"]);
    let script = r#"exec ./threads named "$(printf '=a,"b"\033[2J\n\302\233')" 200"#;
    let output = |flags| lab.watch_with(&format!("./coreglass watch -i 100 {flags}"), script).0;
    let [table, csv, json] = ["", "-c", "--json"].map(output);
    assert!(![&table, &csv, &json].iter().any(|text| text.contains(['\x1b', '\u{9b}'])));
    assert!(table.contains(r#" =a,"b"\u{1b}[2J\ 0."#), "{table}");
    let mut records = csv::Reader::from_reader(csv.as_bytes()).into_records().map(Result::unwrap);
    assert!(records.any(|record| &record[2] == r#"'=a,"b"\u{1b}[2J\n\u{9b}"#), "{csv}");
    assert_eq!(super::Watched::parse(&json).named("=a,\"b\"\x1b[2J\n\u{9b}").len(), 1);
}

#[test]
fn wrong_calls_name_their_cause() {
    let lab = Lab::with(&[]);
    for (flags, status, cause) in [
        ("--by class -f memroy", 2, "near it are memory"),
        ("--by class -f add", 2, "It is a name with --by mnemonic"),
        ("-i 0", 2, "at least 50ms"),
        ("-s 0", 2, "from 1"),
        ("-n x", 2, "invalid digit"),
        ("--prometheus 99999", 2, "write a port"),
        ("--prometheus 0 -m", 2, "too many mnemonics"),
        ("gzip", 2, "starts no command"),
        ("", 1, "cannot watch process 99999999: no process 99999999 is running"),
    ] {
        let (code, error) = lab.outcome(&format!("./coreglass watch -p 99999999 {flags}"));
        assert!(code == Some(status) && error.contains(cause), "{flags}: {code:?} {error}");
    }
}

#[test]
fn a_closed_pipe_ends_it_quietly() {
    let lab = Lab::with(&[]);
    let script = "{ ./coreglass watch --timer -c -i 1000 -p $$; echo $? >&2; } | head -1";
    let (_, error) = lab.outcome(script);
    assert_eq!(Vec::from_iter(error.lines().skip(1)), ["0"]);
}
