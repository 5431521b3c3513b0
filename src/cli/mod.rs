//! The command line: one file for each subcommand, and what they share.

mod admin;
mod banner;
mod call;
mod call_output;
#[cfg(feature = "certs")]
mod certs;
mod check;
mod connect;
mod convert;
mod deploy;
mod early_output;
mod enrolment;
mod graph;
mod health;
mod help;
mod home_option;
mod init;
mod join;
mod log;
mod manuals;
mod many;
mod node_options;
mod notify;
mod output;
mod pid_1;
mod proxy;
mod queue;
mod replay;
mod routes;
mod send;
mod service;
mod signals;
mod status;
mod status_of_fleet;
mod test;
mod test_report;
mod trace;
mod transfer;
mod up;

use std::{env, fmt, io, path::Path, process::ExitCode, time::Duration};

use clap::{Arg, CommandFactory, FromArgMatches, Parser, Subcommand};
use tokio::runtime::Builder;

use crate::{FileError, Network, text::describe, transport::raise_descriptor_limit};

/// Relays messages between machines that cannot reach each other directly.
#[derive(Parser)]
#[command(name = "outernet", version, after_help = AFTER_HELP)]
struct CommandLine {
    #[command(subcommand)]
    command: Command,
}

const AFTER_HELP: &str = "\
Start with `outernet up`, which runs a demo network and says what to type next.
`outernet help COMMAND` gives the options of a command, and an example.

Exit status: 0 done, 1 a negative answer, 2 bad usage or a bad file.
`call` exits as its program did. It and `connect` exit with 255 if the network failed.
RUST_LOG sets what is logged to standard error, for example RUST_LOG=debug.";

#[derive(Subcommand)]
enum Command {
    /// Run the nodes of a network file, this machine's node in a fleet, or the demo
    Up(Box<up::Up>),
    /// Found a fleet, with this machine as its owner
    Init(init::Init),
    /// Print a join command for each new machine of the fleet
    Invite(enrolment::Invite),
    /// Join a fleet with a token, and run this machine's node
    Join(join::Join),
    /// Check the fleet's file, and bring its changes to every node
    Apply(enrolment::Apply),
    /// End a member's key, or withdraw its invitation
    Remove(enrolment::Remove),
    /// Play a batch file or a recording through real nodes
    Replay(replay::Replay),
    /// Send files or standard input, and wait until the far end confirms them
    Send(send::Send),
    /// Make a node's folder like one on this machine
    Push(transfer::Push),
    /// Make a folder on this machine like a node's
    Pull(transfer::Pull),
    /// List, retry, drop or save what a node's store holds
    Queue(queue::Queue),
    /// Send one message to a program, and get its output and exit status back
    Call(call::Call),
    /// Join standard input and output, a port or SOCKS to a `tcp` application or an exit
    Connect(connect::Connect),
    /// Show the path to a destination, or where it fails
    Trace(trace::Trace),
    /// Ask every node of the network how it is
    Status(status::Status),
    /// Validate a network file, and find its loops and dead ends
    Check(check::Check),
    /// Print the routing tables of a network file
    Routes(routes::Routes),
    /// Draw a network file on standard output
    Graph(graph::Graph),
    /// Test a contest solution, or a running server, against the statement
    Test(test::Test),
    /// Print a network file for one case of a batch file
    Convert(convert::Convert),
    /// Write a compose file or Kubernetes manifests for a network file
    Deploy(deploy::Deploy),
    /// Make the authority and the node certificates that a network file lacks
    #[cfg(feature = "certs")]
    Certs(certs::Certs),
    /// Ask whether a process that was started with --admin is listening
    Health(health::Health),
    /// Print a completion script for a shell
    Completions {
        /// The shell that will read it
        shell: clap_complete::Shell,
    },
    /// Print the man page
    Man,
}

/// Runs the `outernet` command with this process's arguments.
pub fn run_command_line() -> ExitCode {
    let command = parse();
    if matches!(command, Command::Up(_) | Command::Join(_))
        && let Some(status) = pid_1::supervise_if_pid_1()
    {
        return status;
    }
    raise_descriptor_limit();
    let outcome = match command {
        Command::Up(up) => up.run(),
        Command::Init(init) => init.run(),
        Command::Invite(invite) => block_on(Builder::new_current_thread(), invite.run()),
        Command::Join(join) => join.run(),
        Command::Apply(apply) => block_on(Builder::new_current_thread(), apply.run()),
        Command::Remove(remove) => block_on(Builder::new_current_thread(), remove.run()),
        Command::Replay(replay) => replay.run(),
        Command::Send(send) => block_on(Builder::new_current_thread(), send.run()),
        Command::Push(push) => block_on(Builder::new_current_thread(), push.run()),
        Command::Pull(pull) => block_on(Builder::new_current_thread(), pull.run()),
        Command::Queue(queue) => queue.run(),
        Command::Call(call) => block_on(Builder::new_current_thread(), call.run()),
        Command::Connect(connect) => connect.run(),
        Command::Trace(trace) => block_on(Builder::new_current_thread(), trace.run()),
        Command::Status(status) => block_on(Builder::new_current_thread(), status.run()),
        Command::Check(check) => check.run(),
        Command::Routes(routes) => routes.run(),
        Command::Test(test) => block_on(Builder::new_current_thread(), test.run()),
        Command::Convert(convert) => convert.run(),
        Command::Deploy(deploy) => deploy.run(),
        Command::Graph(graph) => graph.run(),
        #[cfg(feature = "certs")]
        Command::Certs(certs) => certs.run(),
        Command::Health(health) => block_on(Builder::new_current_thread(), health.run()),
        Command::Completions { shell } => manuals::completions(shell),
        Command::Man => manuals::man(),
    };
    let Err(failure) = outcome else { return ExitCode::SUCCESS };
    if let Some(message) = failure.message() {
        output::note(format_args!("error: {message}"));
    }
    ExitCode::from(failure.status())
}

fn definition() -> clap::Command {
    help::with_groups_and_examples(CommandLine::command())
}

/// An empty variable counts as unset, because that is how compose files and units unset one.
fn parse() -> Command {
    let unset_if_empty = |arg: Arg| match arg.get_env().and_then(env::var_os) {
        Some(value) if value.is_empty() => arg.env(None),
        _ => arg,
    };
    let mut definition = definition().mut_subcommands(|command| command.mut_args(unset_if_empty));
    let parsed = CommandLine::from_arg_matches(&definition.get_matches_mut());
    parsed.unwrap_or_else(|error| error.format(&mut definition).exit()).command
}

enum Failure {
    /// A negative answer that is already printed.
    Reported,
    Negative(String),
    BadInput(String),
    /// Any status, with the error to print if there is one.
    Status(u8, Option<String>),
}

impl Failure {
    fn negative(message: impl fmt::Display) -> Self {
        Self::Negative(message.to_string())
    }

    fn status(&self) -> u8 {
        match self {
            Self::Reported | Self::Negative(_) => 1,
            Self::BadInput(_) => 2,
            Self::Status(status, _) => *status,
        }
    }

    fn message(&self) -> Option<&str> {
        match self {
            Self::Reported => None,
            Self::Negative(message) | Self::BadInput(message) => Some(message),
            Self::Status(_, message) => message.as_deref(),
        }
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Negative(describe(&error))
    }
}

impl From<FileError> for Failure {
    fn from(error: FileError) -> Self {
        Self::BadInput(error.to_string())
    }
}

/// Loads a network file for a command that acts on its paths, and gives the warnings about its text.
fn load_and_warn(file: &Path) -> Result<Network, FileError> {
    let network = Network::load(file)?;
    for (line, warning) in network.warnings() {
        output::note(format_args!("{}:{line}: warning: {warning}", network.source.name()));
    }
    Ok(network)
}

fn block_on<T>(
    mut runtime: Builder,
    work: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Failure> {
    let runtime = runtime.enable_all().build();
    let runtime = runtime
        .map_err(|error| Failure::negative(format_args!("cannot start: {}", describe(&error))))?;
    let outcome = runtime.block_on(async {
        signals::keep_exit_statuses()?;
        work.await
    });
    // A thread may be stuck on standard input or output for good.
    runtime.shutdown_timeout(Duration::from_millis(200));
    outcome
}
