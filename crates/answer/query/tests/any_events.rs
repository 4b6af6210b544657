//! A file's checksums say nothing of its sense, so every view must cope with any events.
#![allow(clippy::unwrap_used)]

mod support;

use std::collections::HashMap;
use std::io;

use coreglass_analysis::{Clock, Filter, SliceLimits};
use coreglass_model::crossing::{Call, Step, StepWriter};
use coreglass_model::event::*;
use coreglass_model::explorer::Stacks;
use coreglass_model::page::Part;
use coreglass_model::table::{Cell, Table};
use coreglass_model::timeline::{TimelineSink, Track};
use coreglass_query::export::write_slices;
use coreglass_query::{
    EnclaveOptions, Keeps, Loaded, Options, PAGE_KEEPS, SourceSearch, Study, page,
};
use proptest::collection::vec;
use proptest::prelude::*;
use support::{ask, folded_sum, questions};

/// Mostly small, so that events refer to each other, and sometimes as large as can be.
fn number() -> impl Strategy<Value = u64> + Clone {
    prop_oneof![12 => 0..3u64, 3 => 0..20u64, 1 => u64::MAX - 2..=u64::MAX]
}

fn event() -> impl Strategy<Value = Event> {
    (0..28u8, prop::array::uniform8(number()), vec(number(), 0..6), vec(any::<u8>(), 0..24))
        .prop_map(|(kind, n, list, bytes)| {
            let [a, b, c, d, ..] = n.map(|number| number as u32);
            let [.., e, f, g, h] = n;
            let (name, ids) =
                (format!("name {d}"), list.iter().map(|&number| number as u32).collect::<Vec<_>>());
            match kind {
                0 => Source {
                    id: a,
                    name,
                    counted: b as i32,
                    mechanism: c as i32,
                    rate_hz: e,
                    includes_kernel: f == 0,
                }
                .into(),
                1 => Thread { id: a, pid: b, tid: c, name }.into(),
                2 => Module {
                    id: a,
                    path: name,
                    arch: b as i32,
                    kind: c as i32,
                    ..Module::default()
                }
                .into(),
                3 => Stack { first_id: a, parent: b, modules: ids, addresses: list }.into(),
                4 => Function {
                    module: a,
                    start: e,
                    size: f,
                    owners: vec![name.clone(); h as usize % 3],
                    name,
                    origin: b as i32,
                    identity: None,
                }
                .into(),
                5 => Code { module: a, start: e, bytes }.into(),
                6 => Text { id: a, value: name, identity: None }.into(),
                7 => SourceMap {
                    module: a,
                    start: e,
                    row_line_steps: ids.iter().map(|&id| id as i32).collect(),
                    row_sizes: ids.clone(),
                    row_files: ids.clone(),
                    row_inlines: ids.clone(),
                    inline_parents: ids,
                    ..SourceMap::default()
                }
                .into(),
                8 | 9 => Wait {
                    start_ns: e,
                    duration_ns: f.checked_sub(1),
                    thread: a,
                    preempted: g == 0,
                    stack: b,
                    cut: c as i32,
                    lock: d,
                    look_interval_ns: h.checked_sub(1),
                    waker: c,
                    waker_lead_ns: g,
                }
                .into(),
                24 => {
                    Lock { id: a, kind: b as i32, object: c, offset: e.checked_sub(1), address: f }
                        .into()
                }
                25 => Holding {
                    time_ns: e,
                    weight_ns: f,
                    lock: a,
                    waiter: b,
                    waiter_stack: c,
                    holder: d,
                    stack: g as u32,
                    cut: 0,
                    is_inferred: h == 0,
                }
                .into(),
                26 => {
                    let site = |&bytes: &u64| SiteChange {
                        thread: b,
                        stack: c,
                        allocations: g as f64,
                        bytes,
                        frees: f64::from_bits(h),
                        freed_bytes: f,
                        variance: f64::from_bits(g),
                        ..SiteChange::default()
                    };
                    HeapChange {
                        time_ns: e,
                        heap: a,
                        sites: list.iter().map(site).collect(),
                        end: d as i32,
                    }
                    .into()
                }
                27 => Placed { pid: a, object: b, start: e, size: f }.into(),
                10 => Loss { time_ns: e, count: f, cause: a as i32 }.into(),
                11 => {
                    Finish { time_ns: e, user_ns: Some(f), system_ns: Some(g), ..Finish::default() }
                        .into()
                }
                12 => {
                    Object { id: a, kind: b as i32, name, stack: c, thread: d, ..Object::default() }
                        .into()
                }
                13 => {
                    Topology { nodes: vec![Node { id: a, cpus: ids }], line_size: b, page_size: c }
                        .into()
                }
                14 if h == 0 && g == 0 => Caches {
                    line_size: a,
                    levels: list.iter().map(|&size| CacheLevel { size, ways: b }).collect(),
                    instructions: (c > 0).then_some(CacheLevel { size: e, ways: c }),
                }
                .into(),
                14 => {
                    let served = Served {
                        module: b,
                        address: f,
                        object: c,
                        reads: g == 1,
                        writes: h == 1,
                        counts: list,
                    };
                    Simulated {
                        thread: a,
                        time_ns: e,
                        by_instruction: vec![served.clone()],
                        fetches: vec![served.clone()],
                        calls: vec![SimulatedCalls {
                            module: b,
                            address: f,
                            callee_module: c,
                            callee_address: e,
                            count: e,
                            costs: served.counts.clone(),
                        }],
                        by_page: vec![served],
                        mispredicted: vec![Mispredicted { module: b, address: f, times: e }],
                    }
                    .into()
                }
                15 => {
                    let region = TouchedRegion {
                        path: name.clone(),
                        start: g,
                        size: h,
                        pages: n[0],
                        resident_pages: n[1],
                        huge: h == 1,
                    };
                    Touched {
                        start_ns: e,
                        end_ns: f,
                        pid: a,
                        process: name,
                        page_size: b,
                        regions: vec![region],
                        resets: c,
                        short: d == 1,
                    }
                    .into()
                }
                16 => Traffic { time_ns: e, name, cpu: a, reads: f, writes: g }.into(),
                _ => Sample {
                    time_ns: e,
                    thread: a,
                    source: b,
                    weight: f,
                    module: c,
                    address: g,
                    callers: d,
                    cut: h as i32,
                    exact: h == 1,
                    inferred: h == 2,
                    cpu: Some(a),
                    access: (kind > 19).then(|| Access {
                        origin: d as i32,
                        address: list.first().copied(),
                        size: c,
                        reads: e == 1,
                        writes: f == 1,
                        instruction_step: b as i32,
                        object: d,
                        offset: list.get(1).copied(),
                        level: ids.get(2).map(|&level| level as i32),
                        latency_cycles: ids.get(3).copied(),
                        contended: ids.get(1).map(|&flag| flag == 1),
                        node: ids.get(4).copied(),
                        data_source: None,
                        stored_nearby: h,
                    }),
                }
                .into(),
            }
        })
}

fn step() -> impl Strategy<Value = Step> {
    (0..16u8, number(), number()).prop_map(|(kind, a, b)| {
        let call = |kind| Call { enclave: a as u32, kind, index: b as u32 };
        match kind {
            0..3 => Step::Enter { call: call(CallKind::Ecall), is_switchless: a == 2 },
            3..5 => Step::Enter { call: call(CallKind::Ocall), is_switchless: false },
            5 => Step::Exits(a >> 4),
            6 => Step::PageIn(a >> 4),
            7 => Step::Woken { waker: a as u32, ago_ns: b },
            8 if a == 1 => Step::Break,
            8..11 => [Step::Exit, Step::Wait, Step::Wake][usize::from(kind - 8)],
            _ => Step::Return(a as u32),
        }
    })
}

fn enclave_event() -> impl Strategy<Value = Event> {
    (0..12u8, prop::array::uniform4(number()), vec((number(), step()), 1..40)).prop_map(
        |(kind, n, steps)| {
            let ([a, b, c, d], [.., e, f]) = (n.map(|number| number as u32), n);
            match kind {
                0 | 1 => Enclave {
                    id: a,
                    mode: b as i32,
                    epc_bytes: e,
                    has_allow_lists: f == 1,
                    ..Enclave::default()
                }
                .into(),
                2 | 3 => {
                    let name = format!("name {d}");
                    Bridge {
                        enclave: a,
                        kind: b as i32,
                        index: c,
                        name,
                        allowed: vec![d],
                        ..Bridge::default()
                    }
                    .into()
                }
                4 => Eviction { time_ns: e, enclave: a, page: f }.into(),
                5 => EnclavePages { enclave: a, resets: b, touched: e, ..EnclavePages::default() }
                    .into(),
                6 => Signal { number: a, tid: b, address: e, ..Signal::default() }.into(),
                _ => {
                    let (mut writer, mut now_ns) = (StepWriter::new(a), 0u64);
                    for (delta_ns, step) in steps {
                        now_ns = now_ns.saturating_add(delta_ns >> 3);
                        writer.push(now_ns, step);
                    }
                    Crossings { serial: f, ..writer.take().unwrap() }.into()
                }
            }
        },
    )
}

fn assert_well_formed(tables: &[Table]) {
    let is_fraction =
        |cell: &Cell| !matches!(cell, Cell::Share(share) if !(0.0..=1.0).contains(share));
    for table in tables {
        for row in &table.rows {
            assert_eq!(row.len(), table.columns.len());
            assert!(row.iter().all(is_fraction));
        }
    }
}

/// Checks the promise that a sink is given: each track's latest time and depth.
#[derive(Default)]
struct Strict(HashMap<u32, (u64, u32)>);

impl Strict {
    fn step(&mut self, track: u32, time_ns: u64, change: i32) -> io::Result<()> {
        let (latest_ns, depth) = self.0.get_mut(&track).unwrap();
        assert!(time_ns >= *latest_ns);
        (*latest_ns, *depth) = (time_ns, depth.checked_add_signed(change).unwrap());
        Ok(())
    }
}

impl TimelineSink for Strict {
    fn track(&mut self, track: Track) -> io::Result<()> {
        assert!(self.0.insert(track.id, (0, 0)).is_none());
        Ok(())
    }

    fn begin(&mut self, track: u32, time_ns: u64, _name: &str) -> io::Result<()> {
        self.step(track, time_ns, 1)
    }

    fn end(&mut self, track: u32, time_ns: u64) -> io::Result<()> {
        self.step(track, time_ns, -1)
    }
}

fn assert_slices_nest(events: &mut Vec<Event>, options: &Options, most: u64) {
    let loaded = Loaded::read(events, options.clone(), Keeps::LEAST).unwrap();
    let Ok(selection) = loaded.select() else { return };
    let limits = SliceLimits { clock: Clock::Wall, floor: Default::default(), most };
    let mut sink = Strict::default();
    write_slices(&loaded, &selection, events, limits, &mut sink).unwrap();
    assert!(sink.0.values().all(|&(_, depth)| depth == 0));
}

fn process() -> impl Strategy<Value = Event> {
    (prop::array::uniform3(number()), prop::array::uniform4(prop::option::of(number()))).prop_map(
        |(ids, [start_ns, end_ns, cpu_ns, status])| {
            let ([id, pid, parent], status) =
                (ids.map(|id| id as u32), status.map(|status| status as i32));
            Process {
                id,
                pid,
                parent,
                name: format!("name {pid}"),
                command: None,
                start_ns,
                end_ns,
                cpu_ns,
                status,
            }
            .into()
        },
    )
}

fn lock_or_heap_event() -> impl Strategy<Value = Event> {
    (0..5u8, prop::array::uniform8(number())).prop_map(|(kind, n)| {
        let ([a, b, c, d, ..], [.., e, f, g, h]) = (n.map(|number| number as u32), n);
        match kind {
            0 => Lock { id: a, kind: b as i32, object: c, offset: Some(e), address: f }.into(),
            1 => Holding {
                time_ns: e,
                weight_ns: f,
                lock: a,
                waiter: b,
                waiter_stack: c,
                holder: d,
                stack: g as u32,
                cut: 0,
                is_inferred: h == 1,
            }
            .into(),
            2 => Wait {
                thread: a,
                start_ns: e,
                duration_ns: Some(f),
                stack: b,
                lock: c,
                waker: d,
                waker_lead_ns: g,
                ..Wait::default()
            }
            .into(),
            3 => Placed { pid: a, object: b, start: e, size: f }.into(),
            _ => {
                let site = SiteChange {
                    thread: b,
                    stack: c,
                    allocations: g as f64,
                    bytes: f,
                    frees: h as f64,
                    freed_bytes: g,
                    variance: h as f64,
                    ..SiteChange::default()
                };
                HeapChange { time_ns: e, heap: a, sites: vec![site], end: d as i32 }.into()
            }
        }
    })
}

proptest! {
    #![proptest_config(coreglass_testkit::seeded(1500))]

    #[test]
    fn shares_stay_fractions_and_slices_nest(mut events in vec(event(), 0..80), filtered: bool) {
        let functions = filtered.then(|| "name 1".into()).into_iter().collect();
        let options = Options { filter: Filter { functions, ..Filter::default() }, ..Options::default() };
        let mut samples = 0;
        for question in questions(&["summary", "functions", "callers", "tree", "annotate", "off-cpu", "mix"]) {
            let report = ask(&mut events, &options, question).unwrap();
            assert_well_formed(&report.tables);
            samples = report.totals.selected_samples;
        }
        let folded = folded_sum(&mut events, &options);
        let whole = samples.max(u64::from(folded > 0));
        prop_assert!(folded == whole || folded == 100 * whole, "{folded} for {samples}");
        assert_slices_nest(&mut events, &options, 1);
    }

    #[test]
    fn views_of_enclaves_are_well_formed_and_slices_nest(mut events in vec(enclave_event(), 0..30), start_ns in 0..2u64, most in 1..99u64) {
        let enclaves = EnclaveOptions { min_ecalls: Some(1), min_ocalls: Some(2), ..EnclaveOptions::default() };
        let options = Options { filter: Filter { window_ns: start_ns..u64::MAX, ..Filter::default() }, enclaves, ..Options::default() };
        for question in questions(&["enclave", "summary", "advice", "working-set"]) {
            ask(&mut events, &options, question).iter().for_each(|report| assert_well_formed(&report.tables));
        }
        assert_slices_nest(&mut events, &options, most);
    }

    #[test]
    fn views_of_data_are_well_formed_or_refused(mut events in vec(event(), 0..80), choice: prop::sample::Index) {
        let question = *choice.get(&questions(&["memory", "sharing", "working-set", "summary"]));
        ask(&mut events, &Options::default(), question).iter().for_each(|report| assert_well_formed(&report.tables));
    }

    #[test]
    fn any_events_make_a_page(mut events in vec(prop_oneof![2 => event(), 1 => lock_or_heap_event()], 0..60), start_ns in 0..2u64) {
        let options = Options { filter: Filter { window_ns: start_ns..u64::MAX, ..Filter::default() }, ..Options::default() };
        let (loaded, search) = (Loaded::read(&mut events, options.clone(), PAGE_KEEPS).unwrap(), SourceSearch::default());
        let page = page(&mut Study::new(&loaded, &loaded.select().unwrap(), &mut events, &search)).unwrap();
        for part in page.sections.iter().flat_map(|section| &section.parts) {
            let Part::Explorer(explorer) = part else { continue };
            for Stacks { nodes, cells, .. } in explorer.measures.iter().map(|measure| &measure.stacks) {
                prop_assert!(nodes[1..].iter().all(|(_, function)| explorer.functions.contains_key(function)));
                prop_assert!(cells.iter().all(|cell| (cell.node as usize) < nodes.len() && (cell.thread as usize) < explorer.threads.len() && cell.step < explorer.grid.steps));
            }
        }
        assert_slices_nest(&mut events, &options, 9);
    }

    #[test]
    fn every_process_has_one_row_whoever_its_parent_is(mut events in vec(process(), 0..12)) {
        let id = |event: &Event| if let Event::Process(process) = event { process.id } else { 0 };
        let ids = std::collections::BTreeSet::from_iter(events.iter().map(id));
        let [tree, totals] = [0, 1].map(|key| ask(&mut events, &Options::default(), questions(&["processes"])[key]).unwrap().tables.remove(0));
        let counted: f64 = totals.rows.iter().filter_map(|row| totals.cell(row, "processes").number()).sum();
        prop_assert_eq!((tree.rows.len(), counted as usize), (ids.len(), ids.len()));
    }
}
