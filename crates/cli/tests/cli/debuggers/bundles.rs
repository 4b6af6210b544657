//! Bundles as CPUs, people and accidents leave them.

use coreglass_model::flow::Gap;
use coreglass_pt::packet::{PSB, Packet};
use coreglass_testkit::flow::Listing;
use serde_json::{Value, json};

use crate::support::Lab;

fn export(lab: &Lab) -> Value {
    lab.run("./coreglass export --to lldb -o bundle");
    serde_json::from_slice(&lab.read("bundle/trace.json")).unwrap()
}

fn trace_file(thread: &Value) -> String {
    format!("bundle/{}", thread["iptTrace"].as_str().unwrap())
}

/// The packets of each stay in user code, without sync points or time stamps.
fn stays(mut bytes: &[u8]) -> Vec<Vec<u8>> {
    let (mut stays, mut in_sync_point) = (Vec::<Vec<u8>>::new(), false);
    while let Some((packet, length)) = Packet::read(bytes) {
        match packet {
            Packet::Psb | Packet::PsbEnd => in_sync_point = packet == Packet::Psb,
            Packet::Fup(address) | Packet::Enable(address)
                if stays.is_empty() || packet == Packet::Enable(address) =>
            {
                stays.push(Vec::new());
                Packet::Enable(address).write(stays.last_mut().unwrap());
            }
            _ if in_sync_point || matches!(packet, Packet::Tsc(_)) => {}
            _ => stays.last_mut().unwrap().extend(&bytes[..length]),
        }
        bytes = &bytes[length..];
    }
    stays
}

#[test]
fn the_buffers_of_cpus_are_shared_out_among_threads_that_move_between_them() {
    let lab = Lab::with_history();
    let ours = lab.trace_history("threads");
    let mut description = export(&lab);
    let mut turns = Vec::new();
    for thread in description["processes"][0]["threads"].as_array_mut().unwrap() {
        let (tid, stays) = (thread["tid"].as_u64().unwrap(), stays(&lab.read(&trace_file(thread))));
        turns.extend(stays.into_iter().enumerate().map(|(round, packets)| (round, tid, packets)));
        thread["iptTrace"] = Value::Null;
    }
    turns.sort();
    let mut cpus = [(); 2].map(|()| ([&PSB[..], b"\x99\x01\x02\x23"].concat(), Vec::new()));
    for (turn, (_, tid, stay)) in (1..).zip(turns) {
        let (packets, switches) = &mut cpus[turn as usize / 2 % 2];
        Packet::Tsc(1000 * turn + 50).write(packets);
        packets.extend(stay);
        // A switch of the whole CPU, in and then out, at twice the ticks.
        for (flags, ticks) in [(0, 1000 * turn), (1 << 13, 1000 * turn + 100)] {
            switches.extend(
                [15 | flags << 32 | 32 << 48, 0, tid << 32, 2 * ticks + 7]
                    .into_iter()
                    .flat_map(u64::to_le_bytes),
            );
        }
    }
    for (cpu, (packets, switches)) in cpus.iter().enumerate() {
        lab.write(&format!("bundle/{cpu}.pt"), packets);
        lab.write(&format!("bundle/{cpu}.switches"), switches);
    }
    description["cpus"] = (0..2).map(|id| json!({"id": id, "iptTrace": format!("{id}.pt"), "contextSwitchTrace": format!("{id}.switches")})).collect();
    description["tscPerfZeroConversion"] = json!({"timeMult": 4, "timeShift": 1, "timeZero": 7});
    lab.write("bundle/trace.json", description.to_string());
    let lengths = |listing: &Listing| Vec::from_iter(listing.threads.values().map(Vec::len));
    let shared_out = lab.listing("bundle/trace.json");
    assert_eq!((lengths(&shared_out), &shared_out.gaps), (lengths(&ours), &Vec::new()));
    assert!(shared_out.threads == ours.threads);
}

#[test]
fn it_loads_however_it_was_saved_and_names_what_is_missing() {
    let lab = Lab::with_history();
    lab.trace_history("");
    let mut description = export(&lab);
    let count = lab.report("--view mix").total("instructions");
    let process = &mut description["processes"][0];
    let trace = trace_file(&process["threads"][0]);
    process["pid"] = format!(" {} ", process["pid"]).into();
    process["threads"][0]["tid"] =
        format!("0X{:X}", process["threads"][0]["tid"].as_u64().unwrap()).into();
    process["threads"][0]["iptTrace"] = format!("./../{trace}").into();
    let text = format!("\u{feff}\n{description:#}").replace('\n', "\r\n");
    for bytes in
        [text.clone().into_bytes(), text.encode_utf16().flat_map(u16::to_le_bytes).collect()]
    {
        lab.write("bundle/trace.json", bytes);
        assert_eq!(lab.report("bundle/trace.json --view mix").total("instructions"), count);
    }

    let mut packets = lab.read(&trace);
    let start = packets.len() / 2;
    lab.write(&trace, [&packets[start..], &packets[..start], &[0xad; 9], &packets].concat());
    let gaps = Vec::from_iter(lab.listing("bundle/trace.json").gaps.into_iter().map(|gap| gap.1));
    assert_eq!((gaps.first(), gaps.last()), (Some(&Gap::Missing), Some(&Gap::Damaged)));
    lab.report("bundle --view mix").assert_warns("gap (part of the trace is missing)");
    lab.write(&trace, std::mem::take(&mut packets));

    lab.run("rm -r bundle/modules");
    let report = lab.report("bundle --view mix");
    report.assert_warns("modules/0/history that it names cannot be read");
    report.assert_warns("1 gap (code is missing");
    assert_eq!(lab.report("bundle --view mix --elf history").total("instructions"), count);
    for (before, cause) in [
        (format!("rm {trace}"), "intelpt_trace that it names cannot be read (No such file"),
        (r#"echo '{"type": "intel-pt", "cpuInfo": {"vendor": "x"}, "processes": [{"pid": -1}]}' > bundle/trace.json"#.into(), "processes[0].pid"),
        ("echo '{' > bundle/trace.json".into(), "its JSON is wrong"),
    ] {
        let (status, error) = lab.outcome(&format!("{before}; ./coreglass report bundle"));
        assert!(status == Some(1) && error.contains(cause), "{error}");
    }
    assert!(lab.outcome("./coreglass export --to lldb -o bundle").1.contains("bundle exists"));
}

#[test]
fn each_program_of_a_process_is_read_back_with_its_own_code() {
    let lab = Lab::with(&[]);
    lab.trace("--engine software sh -c 'ls / | wc -l; exec date'");
    export(&lab);
    let [ours, again] = ["", "bundle"].map(|file| lab.report(&format!("{file} --view mix")));
    again.assert_no_gap();
    assert_eq!(again.total("instructions"), ours.total("instructions"));
}
