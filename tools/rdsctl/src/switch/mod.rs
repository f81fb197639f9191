// SPDX-License-Identifier: GPL-2.0

//! `rdsctl switch`.

mod checks;
mod kmod;
mod modprobe_conf;
mod settings;

use crate::endpoint::{self, Transport};
use crate::output;
use anyhow::{anyhow, bail, ensure, Context, Result};
use kmod::{ModuleFile, LAYER, TRANSPORT};
use serde::Serialize;
use settings::Settings;
use std::fmt;

const CAP_SYS_MODULE: u32 = 16;

#[derive(Clone, Copy, PartialEq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
enum Module {
    /// This project's, in the build that is installed
    Rust,
    /// The kernel's own
    C,
}

impl Module {
    fn name(self) -> &'static str {
        match self {
            Self::Rust => "rust",
            Self::C => "c",
        }
    }

    fn file(self, release: &str) -> Result<Option<ModuleFile>> {
        match self {
            Self::Rust => ModuleFile::rust_transport(),
            Self::C => ModuleFile::c_transport(release),
        }
    }
}

#[derive(clap::Args)]
pub struct Arguments {
    /// The module to load, now and at each boot
    module: Module,
    /// Only check, and fail if the change is not safe
    #[arg(long)]
    dry_run: bool,
    /// Leave the loaded module alone, and only choose the one that is loaded next
    #[arg(long)]
    next_boot: bool,
}

/// One build of one of the two modules.
#[derive(PartialEq, Serialize)]
struct Build {
    module: Module,
    /// `None` for the C module, and for releases that had no version.
    build: Option<String>,
}

impl Build {
    /// Whatever is not on our layer gets the caution that the C module needs.
    fn loaded() -> Option<Self> {
        let build = kmod::version(TRANSPORT);
        // The last release has no version, and a layer that is built in has no holders.
        let is_ours = kmod::sysfs(LAYER, "holders").join(TRANSPORT).exists()
            || (build.is_some() && build == kmod::version(LAYER));
        let module = if is_ours { Module::Rust } else { Module::C };
        kmod::is_present(TRANSPORT).then_some(Self { module, build })
    }
}

impl fmt::Display for Build {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.module, &self.build) {
            (Module::C, _) => f.write_str("the C module"),
            (Module::Rust, Some(build)) => write!(f, "the Rust module {build}"),
            (Module::Rust, None) => f.write_str("an older Rust module"),
        }
    }
}

#[derive(Serialize)]
struct Switch {
    #[serde(flatten)]
    target: Build,
    previous: Option<Build>,
    /// Whether the kernel's module changes, and not only the choice for the next boot.
    reloads: bool,
    #[serde(skip)]
    release: String,
}

impl Switch {
    /// Changes nothing, and fails with every obstacle.
    fn plan(module: Module, next_boot: bool) -> Result<Self> {
        ensure!(may_load_modules(), "switching needs root");
        let release = kmod::read("/proc/sys/kernel/osrelease").context("/proc is not mounted")?;
        let previous = Build::loaded();
        if previous.is_some() {
            ensure!(
                kmod::refcnt(TRANSPORT).is_some(),
                "{TRANSPORT} is built into this kernel"
            );
            // This fails in a network namespace, from which the host would look idle.
            endpoint::open(Transport::Rdma)?;
        }
        let (file, layer) = (module.file(&release)?, ModuleFile::find(LAYER)?);
        let enforces = kmod::enforces_signatures();
        let mut found = checks::files(module, file.as_ref(), layer.as_ref(), &release, enforces);
        let Some(file) = file else {
            return Err(refusal(&found));
        };
        let target = Build {
            module,
            build: file.version,
        };
        let switch = Self {
            reloads: !next_boot && previous.as_ref() != Some(&target),
            target,
            previous,
            release,
        };
        if switch.reloads && switch.replaces_layer() {
            found.extend(checks::stale_layer());
        }
        if let (true, Some(previous)) = (switch.reloads, &switch.previous) {
            found.extend(checks::unloading(previous.module, module)?);
        }
        if !found.is_empty() {
            return Err(refusal(&found));
        }
        Ok(switch)
    }

    fn replaces_layer(&self) -> bool {
        self.target.module == Module::Rust
            && kmod::is_present(LAYER)
            && kmod::version(LAYER) != self.target.build
    }

    fn apply(&self) -> Result<()> {
        let (chosen, settings) = (modprobe_conf::chosen(), Settings::save());
        // First, as a program that opens a socket meanwhile makes the kernel run modprobe.
        modprobe_conf::choose(self.target.module)?;
        if !self.reloads {
            return Ok(());
        }
        let undo_choice = || {
            if let Err(error) = modprobe_conf::choose(chosen) {
                eprintln!("rdsctl: {error:#}");
            }
        };
        self.unload().inspect_err(|_| undo_choice())?;
        let Err(error) = self.load() else {
            return Ok(());
        };
        undo_choice();
        let now = match self.go_back(&settings).map(|()| Build::loaded()) {
            Ok(None) => format!("No {TRANSPORT} is loaded"),
            Ok(now) if now == self.previous => "The previous module is loaded again".into(),
            Ok(Some(other)) => format!("RDS is now served by {other}"),
            Err(error) => format!("No {TRANSPORT} is loaded, as going back failed too: {error:#}"),
        };
        bail!("cannot load {}: {error:#}\n{now}", self.target)
    }

    fn unload(&self) -> Result<()> {
        let Some(previous) = &self.previous else {
            return Ok(());
        };
        // Nothing can make the C module refuse peers, so the last look comes just before `rmmod`.
        let found = checks::unloading(previous.module, self.target.module)?;
        if !found.is_empty() {
            return Err(refusal(&found));
        }
        // `modprobe -r` would take the core too, with its settings.
        kmod::run("rmmod", &[TRANSPORT]).map_err(|error| refusal(&[format!("{error:#}")]))?;
        Ok(())
    }

    fn load(&self) -> Result<()> {
        if self.replaces_layer() {
            kmod::run("rmmod", &[LAYER])?;
        }
        let warnings = kmod::run("modprobe", &[TRANSPORT])?;
        // The loader puts the C module in the place of one whose signature is rejected.
        if Build::loaded().as_ref() != Some(&self.target) {
            let cause = Some(warnings).filter(|it| !it.is_empty());
            bail!(cause.unwrap_or("an `install` line in modprobe.d overrides it".into()));
        }
        Ok(())
    }

    /// Leaves alone whatever has been loaded meanwhile, which may have connections by now.
    fn go_back(&self, settings: &Settings) -> Result<()> {
        let (Some(previous), false) = (&self.previous, kmod::is_present(TRANSPORT)) else {
            return Ok(());
        };
        let load = |module: Module, settings: &Settings| {
            let file = module.file(&self.release)?;
            let file = file.context("the module is not installed")?;
            let has_layer = kmod::is_present(LAYER) && kmod::version(LAYER) == file.version;
            ensure!(
                module == Module::C || has_layer,
                "its {LAYER} is not loaded"
            );
            settings.load(&file)
        };
        match load(previous.module, settings) {
            // An upgrade has overwritten the older build's files: the C module is the last resort.
            Err(_) if previous.module == Module::Rust => load(Module::C, &Settings::default()),
            result => result,
        }
    }

    fn describe(&self, dry_run: bool) -> String {
        let target = &self.target;
        match (dry_run, self.reloads, &self.previous) {
            (true, ..) => format!("It is safe to switch to {target}."),
            (_, true, Some(previous)) => {
                format!("Switched from {previous} to {target}, also for later boots.")
            }
            (_, true, None) => format!("Loaded {target}, and chose it for later boots."),
            (_, false, Some(previous)) => {
                format!("RDS stays with {previous}. Later boots load {target}.")
            }
            (_, false, None) => format!("Later boots load {target}."),
        }
    }
}

fn may_load_modules() -> bool {
    let status = kmod::read("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|it| it.strip_prefix("CapEff:"));
    let mask = mask.and_then(|it| u64::from_str_radix(it.trim(), 16).ok());
    mask.is_some_and(|it| it & (1 << CAP_SYS_MODULE) != 0)
}

fn refusal(obstacles: &[String]) -> anyhow::Error {
    anyhow!("nothing was changed:\n- {}", obstacles.join("\n- "))
}

pub fn run(arguments: Arguments, json: bool) -> Result<()> {
    let switch = Switch::plan(arguments.module, arguments.next_boot)?;
    if !arguments.dry_run {
        switch.apply()?;
    }
    if json {
        output::json(&switch)
    } else {
        output::line(switch.describe(arguments.dry_run))
    }
}
