//! A child process, what it prints, and how it ends.

use std::{
    fs,
    io::Read,
    os::unix::fs::FileExt,
    process::{Child, Command, Stdio},
    sync::{Arc, Condvar, Mutex},
    thread,
    time::Duration,
};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};

use super::{TIMEOUT, eventually};

/// What one stream has brought so far, and whether it has ended.
#[derive(Clone, Default)]
pub(crate) struct Tap(Arc<(Mutex<(String, bool)>, Condvar)>);

impl Tap {
    fn on(mut stream: impl Read + Send + 'static) -> Self {
        let tap = Self::default();
        let Self(shared) = tap.clone();
        thread::spawn(move || {
            let mut buffer = vec![0; 65_536];
            while let Ok(length @ 1..) = stream.read(&mut buffer) {
                shared.0.lock().unwrap().0 += &String::from_utf8_lossy(&buffer[..length]);
                shared.1.notify_all();
            }
            shared.0.lock().unwrap().1 = true;
            shared.1.notify_all();
        });
        tap
    }

    /// The text, once it is `enough` or has ended.
    fn until(&self, enough: impl Fn(&str) -> bool) -> String {
        self.within(TIMEOUT, enough)
    }

    pub(crate) fn so_far(&self) -> String {
        self.until(|_| true)
    }

    /// All the text of a process that has ended. Its children may keep the stream open.
    fn rest(&self) -> String {
        self.within(Duration::from_secs(1), |_| false)
    }

    fn within(&self, wait: Duration, enough: impl Fn(&str) -> bool) -> String {
        let (state, changed) = &*self.0;
        let waiting = |(text, ended): &mut (String, bool)| !*ended && !enough(text);
        changed.wait_timeout_while(state.lock().unwrap(), wait, waiting).unwrap().0.0.clone()
    }

    #[track_caller]
    pub(crate) fn wait_for(&self, wanted: &str) -> String {
        self.wait_for_nth(1, wanted)
    }

    #[track_caller]
    pub(crate) fn wait_for_nth(&self, count: usize, wanted: &str) -> String {
        let enough = |text: &str| text.matches(wanted).count() >= count;
        let text = self.until(enough);
        assert!(enough(&text), "{wanted:?} did not come in:\n{text}");
        text
    }
}

/// Killed when dropped, which fails the test if it has logged a panic.
pub(crate) struct Process {
    child: Child,
    pub(crate) out: Tap,
    pub(crate) log: Tap,
}

#[derive(Debug)]
pub(crate) struct Finished {
    pub(crate) status: Option<i32>,
    pub(crate) out: String,
    pub(crate) log: String,
}

pub(crate) fn finish(command: Command) -> Finished {
    Process::spawn(command).wait()
}

impl Process {
    pub(crate) fn spawn(mut command: Command) -> Self {
        let mut child = command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        Self {
            out: Tap::on(child.stdout.take().unwrap()),
            log: Tap::on(child.stderr.take().unwrap()),
            child,
        }
    }

    pub(crate) fn signal(&self, signal: Signal) {
        let pid = Pid::from_child(&self.child);
        kill_process(pid, signal).unwrap();
        // Its other threads run on until one has been scheduled to take the signal.
        if signal == Signal::STOP {
            let stopped = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
            waitid(WaitId::Pid(pid), stopped).unwrap();
        }
    }

    pub(crate) fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    pub(crate) fn stop(self) -> Finished {
        self.signal(Signal::TERM);
        self.wait()
    }

    pub(crate) fn wait(mut self) -> Finished {
        let [out, log] = [&self.out, &self.log].map(|tap| tap.until(|_| false));
        eventually("the process ends", || self.child.try_wait().unwrap().is_some());
        Finished { status: self.child.wait().unwrap().code(), out, log }
    }

    /// User and system time so far.
    #[allow(dead_code, reason = "the benchmark uses it")]
    pub(crate) fn cpu_seconds(&self) -> f64 {
        const TICKS_IN_A_SECOND: f64 = 100.0;
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.child.id())).unwrap();
        let fields = stat.rsplit(')').next().unwrap().split_whitespace().skip(11).take(2);
        fields.map(|ticks| ticks.parse::<f64>().unwrap()).sum::<f64>() / TICKS_IN_A_SECOND
    }

    /// The bytes that it has had written to a disk so far.
    #[allow(dead_code, reason = "the benchmark uses it")]
    pub(crate) fn bytes_written(&self) -> f64 {
        let counts = fs::read_to_string(format!("/proc/{}/io", self.child.id())).unwrap();
        counts.lines().find_map(|line| line.strip_prefix("write_bytes: ")?.parse().ok()).unwrap()
    }

    /// All the memory that it can write to.
    pub(crate) fn dump(&self) -> Vec<u8> {
        let folder = format!("/proc/{}", self.child.id());
        let (memory, mut dump) = (fs::File::open(format!("{folder}/mem")).unwrap(), Vec::new());
        let maps = fs::read_to_string(format!("{folder}/maps")).unwrap();
        for line in maps.lines().filter(|line| line.contains(" rw")) {
            let (start, end) = line.split(' ').next().unwrap().split_once('-').unwrap();
            let [start, end] =
                [start, end].map(|address| u64::from_str_radix(address, 16).unwrap());
            let mut region = vec![0; (end - start) as usize];
            // A region may be given back meanwhile.
            if memory.read_exact_at(&mut region, start).is_ok() {
                dump.append(&mut region);
            }
        }
        dump
    }

    pub(crate) fn descriptors(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.child.id())).unwrap().count()
    }

    pub(crate) fn pipes(&self) -> usize {
        let all = fs::read_dir(format!("/proc/{}/fd", self.child.id())).unwrap();
        let targets = all.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
        targets.filter(|target| target.to_string_lossy().starts_with("pipe:")).count()
    }

    /// Sends SIGHUP for the `nth` time, and gives the log once the reload has succeeded.
    #[track_caller]
    pub(crate) fn reload(&self, nth: usize) -> String {
        self.try_reload(nth).unwrap_or_else(|log| panic!("the reload failed:\n{log}"))
    }

    /// Sends SIGHUP for the `nth` time. Either outcome has the log.
    #[track_caller]
    pub(crate) fn try_reload(&self, nth: usize) -> Result<String, String> {
        self.signal(Signal::HUP);
        let log = self.log.wait_for_nth(nth, "reloaded");
        let (outcome, _) = log.match_indices("reloaded").nth(nth - 1).unwrap();
        if log[..outcome].ends_with("not ") { Err(log) } else { Ok(log) }
    }

    /// A figure from the kernel's status of the process, such as `VmHWM`, in MiB.
    pub(crate) fn memory(&self, key: &str) -> f64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        let line = status.lines().find(|line| line.starts_with(key)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() / 1024.0
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
        if !thread::panicking() {
            let log = self.log.rest();
            assert!(!log.contains("panicked"), "{log}");
        }
    }
}

impl Finished {
    /// Standard output, of a command that must have ended with `status`.
    #[track_caller]
    pub(crate) fn exits(self, status: i32) -> String {
        assert_eq!(self.status, Some(status), "{}\n{}", self.out, self.log);
        self.out
    }

    /// It ended with `status`, printed no result, and said all of `words`.
    #[track_caller]
    pub(crate) fn fails(self, status: i32, words: &[&str]) {
        assert!(
            words.iter().all(|word| self.log.contains(word)),
            "{words:?} are not all in:\n{}",
            self.log
        );
        assert_eq!(self.exits(status), "");
    }
}
