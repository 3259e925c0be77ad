//! Tries a grammar in a child process before the server compiles it.
//!
//! llguidance cannot be interrupted while it compiles, and no measure of a grammar's size predicts
//! its time. A process can be killed, but cannot hand over what it has compiled. So the server
//! compiles only what a child has already compiled in time.

mod child;

use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};
pub use child::{TRIAL_ARGUMENT, run_trials};
use llguidance::api::TopLevelGrammar;
use serde::{Deserialize, Serialize};

use super::CompileBudget;
use crate::request::Failure;

const CHECK_INTERVAL: Duration = Duration::from_millis(10);
const START_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_IDLE_CHILDREN: usize = 2;

/// Each order is a line of JSON, and so is its answer: `null`, or why it failed.
#[derive(Serialize, Deserialize)]
pub enum Order {
    /// The first order: the number of tokens, and those that are special or have one byte. A grammar
    /// can name no others, and a whole vocabulary would make each child slow to start.
    Vocabulary(usize, Vec<(usize, Vec<u8>)>),
    /// Translate GBNF to Lark.
    Gbnf(String),
    Compile(TopLevelGrammar),
}

pub struct Trials {
    program: PathBuf,
    vocabulary: Order,
    idle: Mutex<Vec<TrialProcess>>,
}

/// Dropping it kills the child.
struct TrialProcess {
    child: Child,
    socket: BufReader<UnixStream>,
}

impl Trials {
    pub fn new(program: PathBuf, words: Vec<Vec<u8>>) -> Self {
        let count = words.len();
        let is_kept = |word: &[u8]| word.len() == 1 || word.first() == Some(&super::SPECIAL);
        let kept = words.into_iter().enumerate().filter(|(_, word)| is_kept(word)).collect();
        Self { program, vocabulary: Order::Vocabulary(count, kept), idle: Mutex::default() }
    }

    /// Fails if the order fails, or as soon as `budget` says to stop.
    pub fn run(&self, order: &Order, budget: &CompileBudget) -> Result<()> {
        let mut process = match self.take_idle() {
            Some(process) => process,
            None => self.start().map_err(|error| {
                Failure::Internal(format!("cannot start the grammar compiler: {error:#}"))
            })?,
        };
        let problem = process.ask(order, |began| budget.check(began))?;
        let mut idle = self.idle.lock().expect("nothing panics under this lock");
        if idle.len() < MAX_IDLE_CHILDREN {
            idle.push(process);
        }
        problem.map_or(Ok(()), |problem| Err(anyhow!(problem)))
    }

    fn take_idle(&self) -> Option<TrialProcess> {
        let mut idle = self.idle.lock().expect("nothing panics under this lock");
        idle.retain_mut(|process| matches!(process.child.try_wait(), Ok(None)));
        idle.pop()
    }

    fn start(&self) -> Result<TrialProcess> {
        let (socket, theirs) = UnixStream::pair()?;
        socket.set_read_timeout(Some(CHECK_INTERVAL))?;
        socket.set_write_timeout(Some(START_TIMEOUT))?;
        let child = Command::new(&self.program)
            .arg0("slabserve")
            .arg(TRIAL_ARGUMENT)
            .stdin(OwnedFd::from(theirs.try_clone()?))
            .stdout(OwnedFd::from(theirs))
            .stderr(Stdio::null())
            // Ctrl-C starts a drain, during which the child is still needed.
            .process_group(0)
            .spawn()?;
        let mut process = TrialProcess { child, socket: BufReader::new(socket) };
        let problem = process.ask(&self.vocabulary, |began| {
            ensure!(began.elapsed() < START_TIMEOUT, "it took over {START_TIMEOUT:?}");
            Ok(())
        })?;
        problem.map_or(Ok(process), |problem| Err(anyhow!(problem)))
    }
}

impl TrialProcess {
    /// Waits for the answer until `check` fails.
    fn ask(
        &mut self,
        order: &Order,
        check: impl Fn(Instant) -> Result<()>,
    ) -> Result<Option<String>> {
        let (began, mut answer) = (Instant::now(), Vec::new());
        write_line(self.socket.get_mut(), order)?;
        loop {
            match self.socket.read_until(b'\n', &mut answer) {
                Ok(_) if answer.ends_with(b"\n") => return Ok(serde_json::from_slice(&answer)?),
                Err(error) if error.kind() == ErrorKind::WouldBlock => check(began)?,
                _ => bail!("cannot be compiled: the compiler has ended"),
            }
        }
    }
}

impl Drop for TrialProcess {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

fn write_line(to: &mut impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    to.write_all(&line)?;
    to.flush()
}
