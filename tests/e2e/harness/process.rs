//! A child process whose output is collected, and which never outlives its test.

use std::io::{BufRead, BufReader, Cursor, Read};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use super::eventually;

/// The binary, with these space-separated arguments.
pub fn slabserve(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_slabserve"));
    command.args(arguments.split_whitespace()).env_remove("RUST_LOG");
    command
}

pub struct Process {
    child: Child,
    stdout: Capture,
    stderr: Capture,
}

#[derive(Debug)]
pub struct Ended {
    /// The exit code, or `None` if a signal killed the process.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        Self::reading(command, Stdio::null())
    }

    pub fn reading(command: &mut Command, stdin: impl Into<Stdio>) -> Self {
        command.stdin(stdin).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let stdout = Capture::start(child.stdout.take().unwrap());
        let stderr = Capture::start(child.stderr.take().unwrap());
        Self { child, stdout, stderr }
    }

    /// Collects the log only up to the first line that has `marker`. The caller gets the pipe then.
    pub fn logging_until(command: &mut Command, marker: &str) -> (Self, impl Read + use<>) {
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let (mut pipe, mut log) = (BufReader::new(child.stderr.take().unwrap()), String::new());
        while !log.contains(marker) && pipe.read_line(&mut log).unwrap() > 0 {}
        let stdout = Capture::start(child.stdout.take().unwrap());
        (Self { child, stdout, stderr: Capture::start(Cursor::new(log)) }, pipe)
    }

    /// Runs a command that must succeed.
    pub async fn run(command: &mut Command) -> Ended {
        let ended = Self::spawn(command).ended().await;
        assert_eq!(ended.code, Some(0), "{ended:?}");
        ended
    }

    /// Waits for a log line that has `marker`, and returns what follows it.
    pub async fn logged(&self, marker: &str) -> String {
        eventually(async || {
            let (closed, log) = (self.stderr.is_closed(), self.log());
            let rest = log.lines().find_map(|line| Some(line.split_once(marker)?.1.to_owned()));
            assert!(rest.is_some() || !closed, "it ended without logging {marker:?}");
            rest.ok_or_else(|| format!("{marker:?} is not in the log"))
        })
        .await
    }

    pub fn log(&self) -> String {
        self.stderr.text()
    }

    pub fn has_closed_its_log(&self) -> bool {
        self.stderr.is_closed()
    }

    pub fn resident_kib(&self) -> f64 {
        let pid = sysinfo::Pid::from_u32(self.child.id());
        let mut system = sysinfo::System::new().unwrap();
        _ = system.refresh_processes(sysinfo::ProcessesToUpdate::Some(&[pid]), false);
        system.process(pid).unwrap().memory() as f64 / 1024.0
    }

    #[cfg(target_os = "linux")]
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn terminate(&self) {
        self.signal("TERM");
    }

    pub fn signal(&self, name: &str) {
        let kill = format!("kill -{name} {}", self.child.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    pub async fn ended(&mut self) -> Ended {
        let status = eventually(async || {
            let closed = self.stdout.is_closed() && self.stderr.is_closed();
            self.child.try_wait().unwrap().filter(|_| closed).ok_or("it still runs".into())
        })
        .await;
        Ended { code: status.code(), stdout: self.stdout.text(), stderr: self.log() }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
        if thread::panicking() {
            eprintln!("--- the log of slabserve ---\n{}", self.log());
        }
    }
}

/// Reads a pipe to its end, so that the child never blocks on it.
struct Capture {
    text: Arc<Mutex<String>>,
    reader: JoinHandle<()>,
}

impl Capture {
    fn start(pipe: impl Read + Send + 'static) -> Self {
        let text = Arc::<Mutex<String>>::default();
        let shared = text.clone();
        let reader = thread::spawn(move || {
            let (mut pipe, mut line) = (BufReader::new(pipe), String::new());
            while pipe.read_line(&mut line).expect("the output is UTF-8") > 0 {
                shared.lock().unwrap().push_str(&std::mem::take(&mut line));
            }
        });
        Self { text, reader }
    }

    fn text(&self) -> String {
        self.text.lock().unwrap().clone()
    }

    fn is_closed(&self) -> bool {
        self.reader.is_finished()
    }
}
