//! `serve --stores`, and history from a thread's birth.

use coreglass_testkit::{checker, need};

use super::{assert_has, listed};
use crate::support::Lab;

fn debug(lab: &Lab, options: &str, command: &str, commands: &str) -> Result<String, String> {
    let flags = format!("-nx -batch -x commands {}", command.split(' ').next().unwrap());
    let commands = format!(
        "set sysroot /\ntarget remote | ./coreglass serve {options} -- {command}\n{commands}"
    );
    Ok(lab.debug(&checker("bin/gdb")?, &flags, &commands))
}

fn last_write(place: &str) -> String {
    format!("eval \"monitor last-write %p\", {place}")
}

/// `COREGLASS_SEEDS` asks for more programs.
#[test]
fn the_last_of_four_threads_to_store_under_a_lock_is_named() {
    let lab = Lab::with(&["last_writer"]);
    let commands = format!("break done\ncontinue\n{}\ncontinue", last_write("&shared"));
    for seed in 0..std::env::var("COREGLASS_SEEDS").map_or(4, |count| count.parse().unwrap()) {
        let kind = ["mutex", "spin"][seed % 2];
        let text =
            need!(debug(&lab, "--stores", &format!("./last_writer {seed} {kind}"), &commands));
        let truth = &text.rsplit_once("last store_").expect(&text).1[..1];
        assert_has(
            &text,
            &[
                "The last write to",
                "which has ended",
                "#0",
                &format!("in store_{truth} at "),
                "last_writer.c:",
                "#1",
                "in work ",
            ],
        );
    }
    let text = need!(debug(&lab, "--stores", "./last_writer 0 race", &commands));
    assert_has(&text, &["race, and coreglass cannot order them"]);
}

#[test]
fn stores_by_the_kernel_and_by_wide_instructions_count_and_a_lost_one_is_said_to_be() {
    let source = r#"#include <string.h>
        #include <unistd.h>
        char early[4096], text[64], filled[100000], never[64];
        volatile long busy;
        void fill(char *bytes, int count) { memset(bytes, 1, count); }
        void shorter(void) { fill(text, 5); }
        void done(void) {}
        int main(int count, char **words) {
            int ends[2];
            early[2000] = 1;
            for (long turn = 0; turn < 200000000; turn++) busy = turn;
            pipe(ends), write(ends[1], "twelve bytes", 12), read(ends[0], text, 64);
            shorter(), fill(filled, sizeof filled), done();
        }"#;
    let lab = Lab::with(&[]);
    lab.compile("wide", "-w", source);
    let places = ["&early[2000]", "&text[4]", "&text[5]", "&text[30]", "&filled[70000]"]
        .map(last_write)
        .join("\n");
    let text = need!(debug(
        &lab,
        "--stores",
        "./wide",
        &format!("break done\ncontinue\n{places}\nmonitor last-write nowhere")
    ));
    let answers = [
        "does not reach back",
        " in shorter ",
        "12 bytes at",
        "by the system call read",
        " in main ",
        "No thread has written",
        " in fill ",
        " in main ",
    ];
    assert_has(&text, &[&answers[..], &["last-write ADDRESS [LENGTH]"]].concat());
    assert_has(
        &need!(debug(&lab, "--engine none", "./wide", "monitor last-write 0x1000")),
        &["with --stores"],
    );
}

#[test]
fn only_what_was_really_written_is_blamed() {
    let source = r#"#define _GNU_SOURCE
        #include <immintrin.h>
        #include <poll.h>
        #include <pthread.h>
        #include <sys/mman.h>
        #include <sys/uio.h>
        #include <unistd.h>
        int lanes[8]; char bytes[16], *page, list[8]; long bits[4], word; struct pollfd polled; volatile int guarded, step; pthread_spinlock_t lock;
        void first(void) { lanes[1] = bytes[5] = bits[0] = word = *page = *list = 7; }
        void masked(void) {
            _mm256_maskstore_epi32(lanes, _mm256_set_epi32(-1, 0, 0, 0, 0, 0, 0, -1), _mm256_set1_epi32(9));
            _mm_maskmoveu_si128(_mm_set1_epi8(9), _mm_set_epi32(0, 0, 0x80, 0), bytes);
        }
        void atomic(void) { asm volatile("lock btsq %1, %0" : "+m"(*bits) : "r"(200L) : "memory"); __sync_bool_compare_and_swap(&word, 1, 2); }
        void *try(void *_) { while (step != 1); if (pthread_spin_trylock(&lock)) guarded = 1; for (step = 2; step != 3;); return _; }
        void hold(void) { pthread_spin_lock(&lock); for (step = 1; step != 2;); guarded = 2; pthread_spin_unlock(&lock); step = 3; }
        void done(void) {}
        int main(void) {
            int ends[2]; pthread_t thread;
            page = mmap(0, 4096, 3, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
            first(), masked(), atomic(), madvise(page, 4096, MADV_DONTNEED), pipe(ends), write(ends[1], "x", 1), polled.fd = *ends, poll(&polled, 1, 0);
            pthread_spin_init(&lock, 0), pthread_create(&thread, 0, try, 0), hold(), pthread_join(thread, 0), done();
            readv(*ends, &(struct iovec){list, 8}, 1), done();
        }"#;
    let lab = Lab::with(&[]);
    lab.compile("exact", "-w -mavx2 -pthread", source);
    let truths = [
        ("&lanes[1]", " in first "),
        ("&lanes[7]", " in masked "),
        ("&bytes[5]", " in first "),
        ("&bytes[4]", " in masked "),
        ("&bits[0]", " in first "),
        ("&bits[3]", " in atomic "),
        ("&word", " in first "),
        ("page", "system call madvise"),
        ("&polled.revents", "system call poll"),
        ("&guarded", " in hold "),
    ];
    let asks = truths.map(|(place, _)| format!("echo ==\n{}", last_write(place))).join("\n");
    let text = need!(debug(
        &lab,
        "--stores",
        "./exact",
        &format!("break done\ncontinue\n{asks}\necho ==\ncontinue\n{}", last_write("list"))
    ));
    let answers = Vec::from_iter(text.split("==").skip(1));
    for ((place, truth), answer) in truths.iter().zip(&answers) {
        assert!(answer.contains(truth) && !answer.contains("may have"), "{place}: {answer}");
    }
    assert_has(
        answers[truths.len()],
        &["is known", " in first ", "may have written there since, by the system call readv"],
    );
}

#[test]
fn the_history_is_the_same_where_stores_are_kept() {
    let lab = Lab::with_history();
    let ours = lab.trace_history("");
    let commands = "break *work\nbreak *done\ncontinue\nrecord btrace pt\ncontinue\nset record instruction-history-size unlimited\nrecord instruction-history 1";
    assert_eq!(
        listed(&need!(debug(&lab, "--stores", "./history", commands))),
        lab.work_in(ours.addresses(1))
    );
}

#[test]
fn a_thread_that_starts_after_recording_has_its_history() {
    let lab = Lab::with(&[]);
    lab.build("debugged", &["-O0"]);
    for options in ["--engine software", "--stores"] {
        let commands = "break main\ncontinue\nrecord btrace pt\nbreak in_thread\ncontinue\ninfo record\nrecord function-call-history 1,1000";
        assert_has(
            &need!(debug(&lab, options, "./debugged", commands)),
            &["(0 gaps) for thread 2", "\tclone3", "\twork"],
        );
    }
}

#[test]
fn what_may_have_written_is_not_forgotten_when_it_leaves_the_ring() {
    let source = r#"#include <fcntl.h>
        #include <pthread.h>
        #include <sys/ioctl.h>
        #include <sys/uio.h>
        int listed[1024], asked[1024];
        void *overwrite(void *_) {
            readv(open("/dev/zero", O_RDONLY), &(struct iovec){listed, 4}, 1), ioctl(open("vague", O_RDONLY), FIONREAD, asked + 512);
            for (volatile long turn = 0; turn < 200000000; turn++);
        }
        void done(void) {}
        int main(void) { pthread_t thread; *listed = 1, pthread_create(&thread, 0, overwrite, 0), pthread_join(thread, 0), done(); }"#;
    let lab = Lab::with(&[]);
    lab.compile("vague", "-w -pthread", source);
    let places = ["listed", "&asked[512]"].map(last_write).join("\n");
    let text =
        need!(debug(&lab, "--stores", "./vague", &format!("break done\ncontinue\n{places}")));
    assert_has(
        &text,
        &[
            "is known to be",
            " in main ",
            "since, by the system call readv",
            " in overwrite ",
            "does not reach back",
        ],
    );
}
