// SPDX-License-Identifier: GPL-2.0

//! Inspect, test and measure RDS and SDP over RDMA.

#![forbid(unsafe_code)]

mod bench;
mod check;
mod conns;
mod debugfs;
mod endpoint;
mod events;
mod health;
mod netlink;
mod output;
mod ping;
mod reset;
mod sdp;
mod stats;
mod status;
mod switch;

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser, Subcommand};
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

const NOTES: &str = "\
The exit status is 0 on success, 1 on failure and 2 for a wrong command line.

To test a new adapter, run `rdsctl check serve 192.0.2.2` on that host, and
`rdsctl check run 192.0.2.2` on another.

To measure a link, run `rdsctl bench serve 192.0.2.2` on that host, and
`rdsctl bench run --size 8K 192.0.2.2` on another.";

/// Inspect, test and measure RDS and SDP over RDMA
///
/// Works with the Rust rds_rdma module and with the kernel's C one. Only `events`, `reset` and
/// the details in `conns` need the Rust module.
#[derive(Parser)]
#[command(version, after_long_help = NOTES)]
struct Arguments {
    /// Print JSON, one value on each line, instead of a table
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Show the module, devices and addresses, and fail if RDS over RDMA cannot work
    Status(status::Arguments),
    /// Fail if a peer that has traffic waiting is down
    Health(health::Arguments),
    /// List RDS's connections, SDP's sockets, and which way each TCP connection under sdp-run goes
    Conns {
        /// List the last changes of each RDS connection instead
        #[arg(long)]
        history: bool,
    },
    /// Print a line whenever an RDS connection comes up, is dropped, or cannot be made
    Events(events::Arguments),
    /// Show the counters, or their rates
    Stats(stats::Arguments),
    /// Time round trips to the RDS core of another host
    Ping(ping::Arguments),
    /// Drop RDS's connections, which come back by themselves, or abort SDP's
    ///
    /// Messages in flight are sent again. RDMA and atomic operations in flight may be dropped, and
    /// with a read or a write its message.
    Reset(reset::Arguments),
    /// Test that RDS and SDP work between two hosts, and write a report
    #[command(subcommand)]
    Check(check::Command),
    /// Change the module that serves RDS, if that is safe
    Switch(switch::Arguments),
    /// Measure throughput and latency with checked traffic
    #[command(subcommand)]
    Bench(bench::Command),
    /// Print a shell's completion script
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Write the manual pages
    Manual {
        /// An existing directory
        directory: PathBuf,
    },
}

fn run(Arguments { json, command }: Arguments) -> Result<()> {
    match command {
        Command::Status(arguments) => status::run(arguments, json),
        Command::Health(arguments) => health::run(arguments, json),
        Command::Conns { history } => conns::run(history, json),
        Command::Events(arguments) => events::run(arguments, json),
        Command::Stats(arguments) => stats::run(arguments, json),
        Command::Ping(arguments) => ping::run(arguments, json),
        Command::Reset(arguments) => reset::run(arguments),
        Command::Check(command) => check::run(command, json),
        Command::Switch(arguments) => switch::run(arguments, json),
        Command::Bench(command) => bench::run(command, json),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "rdsctl", &mut script);
            Ok(io::stdout().write_all(&script)?)
        }
        Command::Manual { directory } => clap_mangen::generate_to(Arguments::command(), &directory)
            .with_context(|| format!("cannot write to {}", directory.display())),
    }
}

fn main() -> ExitCode {
    match run(Arguments::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if output::reader_left(&error) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("rdsctl: {error:#}");
            ExitCode::FAILURE
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn accepts(line: &str) -> bool {
        Arguments::try_parse_from(["rdsctl"].into_iter().chain(line.split_whitespace())).is_ok()
    }

    #[test]
    fn the_definition_is_consistent() {
        Arguments::command().debug_assert();
    }

    #[test]
    fn a_reset_must_say_what_it_means() {
        assert!(accepts("reset --all") && accepts("reset 192.0.2.1 192.0.2.2 --tos 1"));
        assert!(accepts("reset --sdp all") && accepts("reset --sdp 7"));
        for unclear in [
            "--sdp",
            "--sdp some",
            "--sdp 7 --all",
            "--sdp all 192.0.2.1 192.0.2.2",
            "",
            "192.0.2.1",
            "--tos 1",
            "--all 192.0.2.1 192.0.2.2",
            "--all --tos 1",
        ] {
            assert!(!accepts(&format!("reset {unclear}")), "{unclear}");
        }
    }
}
