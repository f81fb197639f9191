// SPDX-License-Identifier: GPL-2.0

//! Runs a program with the preload library in it, and under a supervisor if it would bypass that.

#![deny(unsafe_code)]
#![cfg_attr(not(test), no_main)]

mod ffi;
mod filter;
mod hello;
mod keeper;
mod launch;
mod supervisor;
mod task;

use anyhow::{ensure, Context, Result};
use clap::{CommandFactory, Parser};
use hello::Hello;
use sdp_run::log::{self, Log};
use sdp_run::marker::Marker;
use sdp_run::rules::{Pattern, Rules};
use sdp_run::settings::{self, Settings};
use sdp_run::{program, LAUNCH, LIBRARY};
use std::ffi::{CStr, CString, OsString};
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{self, Path, PathBuf};
use std::time::Duration;
use std::{env, fmt, fs, io};

/// The rules travel in one environment variable, of which Linux takes 128 KiB.
const MAX_RULES_BYTES: usize = 100_000;

const NOTES: &str = "\
A PATTERN is ADDRESS[/PREFIX][:PORT[-PORT]], such as 192.0.2.0/24, :6379 or
[2001:db8::/32]:8000-8099. It is matched with where a program connects to, or listens.

The exit status is the program's. Otherwise it is 2 for a wrong command line, 125 if
sdp-run itself fails, 126 if the program cannot be run and 127 if it is not found.";

/// Run an unmodified TCP program over SDP
///
/// Each connection starts as TCP, and the program keeps its TCP socket. If both ends are under
/// sdp-run and have RDMA, the kernel moves the bytes of a long connection onto it.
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
    /// How long an offer of RDMA waits for an answer; a host that stays silent gets TCP for the next
    /// minute [default: net.sdp.connect_timeout_ms]
    #[arg(long, value_name = "SECONDS", value_parser = settings::parse_seconds)]
    timeout: Option<Duration>,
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
    let mut bytes = Vec::new();
    File::open(path)?
        .take(limit as u64)
        .read_to_end(&mut bytes)?;
    ensure!(bytes.len() < limit, "the file is too long");
    // This heeds a byte order mark. Only a comment has any use for more than ASCII.
    let (text, _, _) = encoding_rs::UTF_8.decode(&bytes);
    text.parse()
}

fn settings(arguments: &Arguments, launcher: &Path) -> Result<Settings> {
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
        log::append_to(path).with_context(|| format!("cannot write to {}", path.display()))?;
    }
    Ok(Settings {
        rules,
        timeout: arguments.timeout,
        log: arguments.log.as_ref().map(path::absolute).transpose()?,
        verbose: arguments.verbose,
        launcher: Some(launcher.into()),
    })
}

/// The library is beside this program where it was built, and under `lib` once installed.
fn library(program: &Path) -> Result<PathBuf> {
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

/// Sets up the environment and the sockets that the program inherits.
fn prepare(arguments: &Arguments) -> Result<()> {
    let launcher = env::current_exe().context("cannot find where sdp-run is")?;
    let settings = settings(arguments, &launcher)?;
    let mut preload = library(&launcher)?.into_os_string();
    if let Some(others) = env::var_os("LD_PRELOAD").filter(|it| !it.is_empty()) {
        preload.extend([":".into(), others]);
    }
    env::set_var("LD_PRELOAD", preload);
    for (name, value) in settings.environment() {
        env::set_var(name, value);
    }
    Hello::Nested.send();

    let log = Log::open(&settings);
    let say = |text: fmt::Arguments<'_>| log.say(text);
    let marker = Marker {
        settings: &settings,
        log: Some(&say),
    };
    ffi::for_each_inherited(|fd| marker.adopted(fd));
    Ok(())
}

/// `/sys/module` would not show SDP if it is built in, or in a container.
fn lacks_sdp() -> bool {
    let protocols = fs::read_to_string("/proc/net/protocols");
    protocols.is_ok_and(|list| !list.lines().any(|line| line.starts_with("SDP ")))
}

fn c_strings(words: &[OsString]) -> Result<Vec<CString>> {
    let convert = |word: &OsString| Ok(CString::new(word.as_bytes())?);
    words.iter().map(convert).collect()
}

/// Returns the exit status.
fn cannot_run(program: &CStr, error: io::Error) -> u8 {
    let program = program.to_string_lossy();
    eprintln!("sdp-run: cannot run {}: {error}", program.escape_debug());
    match error.kind() {
        io::ErrorKind::NotFound => 127,
        _ => 126,
    }
}

fn run(arguments: &Arguments) -> Result<u8> {
    if arguments.manual {
        clap_mangen::Man::new(Arguments::command()).render(&mut io::stdout())?;
        return Ok(0);
    }
    prepare(arguments)?;
    if lacks_sdp() {
        eprintln!("sdp-run: sdp is not loaded, so TCP is used: run `modprobe sdp` as root");
    }
    let argv = c_strings(&arguments.command)?;
    let name = argv.first().context("give a program")?;
    let directories = env::var_os("PATH");
    let mut room = [0; program::PATH_MAX];
    let path = program::search(
        name,
        directories.as_ref().map(|it| it.as_bytes()),
        &mut room,
    );
    let error = match path {
        Some(path) if program::bypass(path).is_some() => launch::exec(path, &argv),
        _ => ffi::execvp(name, &argv),
    };
    Ok(cannot_run(name, error))
}

fn dispatch() -> Result<u8> {
    let words: Vec<_> = env::args_os().skip(1).collect();
    match &c_strings(&words)?[..] {
        [mode, path, argv @ ..] if **mode == *LAUNCH => {
            Ok(cannot_run(path, launch::exec(path, argv)))
        }
        [_] if words[0] == keeper::SUPERVISE => keeper::run().map(|()| 0),
        _ => run(&Arguments::parse()),
    }
}

/// Returns the exit status, unless the program has taken our place.
fn start() -> u8 {
    dispatch().unwrap_or_else(|error| {
        eprintln!("sdp-run: {error:#}");
        125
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
    fn rules_are_read_in_the_usual_encodings() {
        let text = "\u{feff}# Zürich\r\ntcp :22\r\n";
        let wide = |order: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(order).collect();
        let path = env::temp_dir().join(format!("sdp-run-rules-{}", std::process::id()));
        for bytes in [
            text.into(),
            wide(u16::to_le_bytes),
            wide(u16::to_be_bytes),
            b"# Z\xfcrich\ntcp :22".to_vec(),
        ] {
            fs::write(&path, &bytes).unwrap();
            let rules = read_rules(&path);
            fs::remove_file(&path).unwrap();
            assert_eq!(rules.unwrap().to_string(), "tcp :22\n", "{bytes:?}");
        }
    }

    #[test]
    fn an_endless_file_of_rules_is_refused() {
        let error = read_rules(Path::new("/dev/zero")).unwrap_err();
        assert_eq!(error.to_string(), "the file is too long");
    }
}
