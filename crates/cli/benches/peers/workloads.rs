//! The programs that are traced, and their inputs.

use coreglass_testkit::{Scratch, checker};

use crate::bench::Bench;

const SOURCES: [(&str, &str); 9] = [
    (
        "work.py",
        "
import json
def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
data = [{'id': i, 'name': str(i) * 3, 'tags': list(range(i % 9))} for i in range(3000)]
for _ in range(100):
    fib(24); json.loads(json.dumps(data))
",
    ),
    (
        "work.awk",
        r#"
BEGIN {
    for (i = 0; i < 12000000; i++) {
        n[i % 5003] += i * 2
        if (i % 7 == 0) s = s substr("abcdefgh", i % 8, 1)
        if (length(s) > 50) s = ""
    }
}
"#,
    ),
    (
        "work.pl",
        r#"
sub fib { my $n = shift; $n < 2 ? $n : fib($n - 1) + fib($n - 2) }
for (1 .. 30) {
    fib(24);
    for (1 .. 100000) { my $word = "word" . $_ % 997; $seen{$1}++ if $word =~ /(\d+)7$/ }
    my @sorted = sort { $a <=> $b } map { $_ * 7919 % 10007 } 1 .. 50000;
}
"#,
    ),
    (
        "work.sql",
        "
create table t as with recursive n(i) as (select 1 union all select i + 1 from n where i < 900000)
    select i, i * 7919 % 10007 as k, printf('word%d', i % 997) as w from n;
create index by_k on t(k);
select w, count(*), sum(k) from t group by w order by 3 limit 3;
select count(*) from t a join t b on a.i = b.k where a.w like '%7';
",
    ),
    (
        "work.rb",
        r#"
def fib(n) = n < 2 ? n : fib(n - 1) + fib(n - 2)
60.times { fib(25); (1..50_000).map { |i| "word#{i % 997}" }.tally.sort_by { |word, n| [n, word] } }
"#,
    ),
    (
        "work.lua",
        r#"
local function fib(n) if n < 2 then return n end return fib(n - 1) + fib(n - 2) end
for _ = 1, 16 do
    local words = {}
    for i = 1, 50000 do words[i] = ("word%d"):format(i * 7919 % 10007) end
    table.sort(words)
    fib(27)
end
"#,
    ),
    (
        "work.js",
        "
const fib = (n) => (n < 2 ? n : fib(n - 1) + fib(n - 2));
const data = Array.from({ length: 3000 }, (_, id) => ({ id, name: String(id).repeat(3) }));
for (let round = 0; round < 300; round++) fib(28), JSON.parse(JSON.stringify(data));
",
    ),
    (
        "Work.java",
        "
public class Work {
    public static void main(String[] words) {
        for (int round = 0; round < 300; round++) {
            var map = new java.util.TreeMap<Integer, String>();
            for (int i = 0; i < 30000; i++) map.put(i * 7919 % 10007, Integer.toString(i));
        }
    }
}
",
    ),
    (
        "work.sh",
        r#"
for i in $(seq 20); do
    word=$(echo "line $i" | sed 's/line/root/' | cut -c1-4)
    grep -c "$word" /etc/passwd
    basename "/a/b$i"
done
"#,
    ),
];

/// Each takes about a second alone. The other benchmarks use the first four.
pub const TUNED_ON: [(&str, &str); 9] = [
    ("gzip", "gzip -c input"),
    ("xz", "xz -3 -T1 -c short"),
    ("CPython", "/usr/bin/python3 work.py"),
    ("sha256sum", "sha256sum long"),
    ("bzip2", "bzip2 -c short"),
    ("mawk", "mawk -f work.awk"),
    ("perl", "perl work.pl"),
    ("sqlite3", "sqlite3 :memory: '.read work.sql'"),
    ("ruby", "ruby work.rb"),
];
pub const PROGRAMS: [(&str, &str); 4] = *TUNED_ON.first_chunk().unwrap();

/// The translator has never been tuned on these.
pub const HELD_OUT: [(&str, &str); 3] = [
    ("lua", "lua5.4 work.lua"),
    ("sort", "sort --parallel=1 lines"),
    ("sed", "sed -E 's/([a-z]+) ([a-z]+)/\\2 \\1/g' short"),
];

/// Those that run much code briefly, or that make their own.
pub const OTHERS: [(&str, &str); 6] = [
    ("true", "true"),
    ("python3 -c pass", "/usr/bin/python3 -c pass"),
    ("compile", "cc -O2 -c frames.c"),
    ("script", "sh work.sh"),
    ("JVM", "java Work"),
    ("Node", "node work.js"),
];

pub fn prepare(bench: &Bench) {
    let [programs, qemu] =
        [Scratch::source(""), checker("debian/root/usr/bin/qemu-x86_64").unwrap()];
    let (programs, qemu) = (programs.display(), qemu.display());
    SOURCES.iter().for_each(|(name, text)| std::fs::write(bench.scratch.path(name), text).unwrap());
    // Source code and machine code, as Debian ships them.
    bench.run(&format!(
        "cp {programs}/frames.c {programs}/spin.h {qemu} .
        tar -c --sort=name --exclude=__pycache__ /usr/lib/python3.11 /usr/bin/python3.11 /usr/include 2> /dev/null | head -c 25000000 > input
        head -c 6000000 input > short; for n in $(seq 10); do cat input; done > long
        seq 2000000 | shuf --random-source=input > lines"
    ));
}
