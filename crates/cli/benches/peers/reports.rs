//! How long a report takes, beside the run that it is of.

use coreglass_testkit::checker;
use coreglass_testkit::firmware::Board;

use crate::bench::{Bench, medians};
use crate::workloads::{PROGRAMS, prepare};

const SQL: &str = "
create table item(id integer primary key, name text, weight real);
with recursive n(i) as (select 1 union all select i + 1 from n where i < 400000)
    insert into item select i, printf('%x', i * 2654435761 % 1000003), i % 977 from n;
create index by_name on item(name);
select count(*), sum(b.weight) from item a join item b on a.name = b.name;
select weight, count(distinct name) from item group by weight order by 2 limit 1;
";

const REPORTS: [(&str, &str); 3] =
    [("summary", ""), ("functions", "--view functions"), ("page", "-o page.html")];

/// Each round times `peer` and then every report.
fn compare(bench: &Bench, name: &str, peer: &str) {
    let [peer_s, reports_s @ ..] = medians(3, || {
        let peer_s = bench.time(peer).wall_s;
        let [summary, functions, page] = REPORTS.map(|(_, options)| {
            bench.run("rm -f .cache/coreglass/checkpoints-*");
            bench.time(&format!("./coreglass report {options}")).wall_s
        });
        [peer_s, summary, functions, page]
    });
    for ((report, _), wall_s) in REPORTS.into_iter().zip(reports_s) {
        Bench::row(&format!("{name}: seconds for the {report}"), wall_s, Some(peer_s));
    }
}

/// The peer is the program's native run.
pub fn of_traces(bench: &Bench) {
    prepare(bench);
    std::fs::write(bench.scratch.path("work.sql"), SQL).unwrap();
    let sqlite = format!("{} :memory: '.read work.sql'", checker("bin/sqlite3").unwrap().display());
    for (name, command) in [PROGRAMS[2], ("sqlite3", &sqlite), PROGRAMS[0]] {
        bench.run(&format!("./coreglass trace -q {command} > /dev/null"));
        compare(bench, name, command);
        let [whole, window] = ["", "--from 1s --until 1.1s"].map(|window| {
            bench.time(&format!("./coreglass report --view functions {window}")).wall_s
        });
        Bench::row(
            &format!("{name}: seconds for 0.1 s of it, beside the whole"),
            window,
            Some(whole),
        );
    }
}

/// The peer is the recording of the guest.
pub fn of_guests(bench: &Bench) {
    for board in [Board::CortexM3, Board::Riscv32] {
        board.build_tasks("-DSCENE=1 -DROUNDS=2500000", &bench.scratch.path("app.elf")).unwrap();
        let qemu = format!("{} -icount shift=5,sleep=off -kernel app.elf", board.qemu().unwrap());
        compare(bench, &format!("{board:?}"), &format!("./coreglass guest -q -- {qemu}"));
    }
}

/// The peer is the same report of a tenth as many.
pub fn of_short_processes(bench: &Bench) {
    for recorder in ["record", "trace"] {
        let [few, many] = [100, 1000].map(|count| {
            let script = format!("for n in $(seq {count}); do /bin/true; done");
            bench.run(&format!("./coreglass {recorder} -q sh -c '{script}'"));
            REPORTS.map(|(_, options)| bench.time(&format!("./coreglass report {options}")))
        });
        for ((report, _), (few, many)) in REPORTS.into_iter().zip(few.into_iter().zip(many)) {
            let what = format!("{recorder} of 1,000 processes: peak MiB for the {report}");
            Bench::row(&what, many.peak_mib, Some(few.peak_mib));
        }
    }
}
