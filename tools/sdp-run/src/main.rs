// SPDX-License-Identifier: GPL-2.0

//! Runs a program with the preload library in it.

#![forbid(unsafe_code)]

use anyhow::{ensure, Context, Result};
use clap::{CommandFactory, Parser};
use sdp_run::rules::{Pattern, Rules};
use sdp_run::settings::{self, Settings};
use std::ffi::OsString;
use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::{self, Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::Duration;
use std::{env, fs, io};

const LIBRARY: &str = "libsdp_preload.so";
/// The rules travel in one environment variable, of which Linux takes 128 KiB.
const MAX_RULES_BYTES: usize = 100_000;

const NOTES: &str = "\
A PATTERN is ADDRESS[/PREFIX][:PORT[-PORT]], such as 192.0.2.0/24, :6379 or
[2001:db8::/32]:8000-8099. It is matched with where a program connects to, or listens.

The exit status is the program's. Otherwise it is 2 for a wrong command line, 125 if
sdp-run itself fails, 126 if the program cannot be run and 127 if it is not found.";

/// Run an unmodified TCP program over SDP
///
/// Each connect tries SDP, and falls back to TCP if the peer or the route has none. Each listener
/// takes both kinds. Programs that are statically linked or set-user-ID stay on TCP.
/// The administrator must have loaded the module, with `modprobe sdp`.
#[derive(Parser)]
#[command(version, after_help = NOTES)]
struct Arguments {
    /// Use SDP only where one of these matches; may be repeated
    #[arg(long, value_name = "PATTERN")]
    sdp: Vec<Pattern>,
    /// Never use SDP where this matches; may be repeated
    #[arg(long, value_name = "PATTERN")]
    tcp: Vec<Pattern>,
    /// Read more rules, one on each line: `sdp PATTERN` or `tcp PATTERN`
    #[arg(long, value_name = "FILE")]
    rules: Option<PathBuf>,
    /// How long a connect waits for SDP; a host that stays silent gets TCP for the next minute
    #[arg(long, value_name = "SECONDS", default_value = settings::DEFAULT_TIMEOUT,
          value_parser = settings::parse_seconds)]
    timeout: Duration,
    /// Say on standard error which way each connection went, and why
    #[arg(short, long)]
    verbose: bool,
    /// Append the same to a file
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,
    /// Print the manual page
    #[arg(long, exclusive = true, hide = true)]
    manual: bool,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

fn read_rules(path: &Path) -> Result<Rules> {
    // Room for comments, but an end to what is no list of rules.
    let limit = 10 * MAX_RULES_BYTES;
    let text = io::read_to_string(io::Read::take(File::open(path)?, limit as u64))?;
    ensure!(text.len() < limit, "the file is too long");
    text.parse()
}

fn settings(arguments: &Arguments) -> Result<Settings> {
    let mut rules = match &arguments.rules {
        Some(path) => read_rules(path).with_context(|| path.display().to_string())?,
        None => Rules::default(),
    };
    rules.sdp.extend_from_slice(&arguments.sdp);
    rules.tcp.extend_from_slice(&arguments.tcp);
    ensure!(
        rules.to_string().len() <= MAX_RULES_BYTES,
        "the rules take more than {MAX_RULES_BYTES} bytes"
    );
    if let Some(path) = &arguments.log {
        let opened = File::options().append(true).create(true).open(path);
        opened.with_context(|| format!("cannot write to {}", path.display()))?;
    }
    Ok(Settings {
        rules,
        timeout: arguments.timeout,
        log: arguments.log.as_ref().map(path::absolute).transpose()?,
        verbose: arguments.verbose,
    })
}

/// The library is beside this program where it was built, and under `lib` once installed.
fn library() -> Result<PathBuf> {
    let program = env::current_exe().context("cannot find where sdp-run is")?;
    let built = program.with_file_name(LIBRARY);
    let prefix = program.ancestors().nth(2).unwrap_or(Path::new("/"));
    let installed = prefix.join("lib/sdp-run").join(LIBRARY);
    let found = if built.is_file() { built } else { installed };
    ensure!(found.is_file(), "{} is missing", found.display());
    ensure!(
        !found.to_string_lossy().contains([' ', ':']),
        "cannot preload {}: its path has a space or a colon",
        found.display()
    );
    Ok(found)
}

fn prepare(arguments: &Arguments) -> Result<Command> {
    let settings = settings(arguments)?;
    let mut preload = library()?.into_os_string();
    if let Some(others) = env::var_os("LD_PRELOAD").filter(|it| !it.is_empty()) {
        preload.extend([":".into(), others]);
    }
    let (program, rest) = arguments.command.split_first().context("give a program")?;
    let mut command = Command::new(program);
    command.args(rest).envs(settings.environment());
    command.env("LD_PRELOAD", preload);
    Ok(command)
}

/// `/sys/module` would not show SDP if it is built in, or in a container.
fn lacks_sdp() -> bool {
    let protocols = fs::read_to_string("/proc/net/protocols");
    protocols.is_ok_and(|list| !list.lines().any(|line| line.starts_with("SDP ")))
}

fn run(arguments: &Arguments) -> Result<ExitCode> {
    if arguments.manual {
        clap_mangen::Man::new(Arguments::command()).render(&mut io::stdout())?;
        return Ok(ExitCode::SUCCESS);
    }
    let mut command = prepare(arguments)?;
    if lacks_sdp() {
        eprintln!("sdp-run: sdp is not loaded, so TCP is used: run `modprobe sdp` as root");
    }
    let error = command.exec();
    let program = Path::new(command.get_program()).display();
    eprintln!("sdp-run: cannot run {program}: {error}");
    let missing = error.kind() == io::ErrorKind::NotFound;
    Ok(ExitCode::from(if missing { 127 } else { 126 }))
}

fn main() -> ExitCode {
    run(&Arguments::parse()).unwrap_or_else(|error| {
        eprintln!("sdp-run: {error:#}");
        ExitCode::from(125)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<Arguments, clap::Error> {
        Arguments::try_parse_from(["sdp-run"].into_iter().chain(line.split_whitespace()))
    }

    #[test]
    fn options_after_the_program_are_its_own() {
        let arguments = parse("--tcp :22 curl -v --timeout x --help").unwrap();
        assert_eq!(
            arguments.command,
            ["curl", "-v", "--timeout", "x", "--help"]
        );
        assert!(!arguments.verbose && arguments.tcp.len() == 1);
    }

    #[test]
    fn wrong_command_lines_are_refused() {
        assert!(parse("--manual").is_ok());
        for line in [
            "",
            "-v",
            "--sdp 80 true",
            "--timeout 0 true",
            "--vrebose true",
        ] {
            assert!(parse(line).is_err(), "{line}");
        }
    }

    #[test]
    fn an_endless_file_of_rules_is_refused() {
        let error = read_rules(Path::new("/dev/zero")).unwrap_err();
        assert_eq!(error.to_string(), "the file is too long");
    }
}
