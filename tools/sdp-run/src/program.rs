// SPDX-License-Identifier: GPL-2.0

//! Finds a program's file, and tells from it whether the preload library would see its sockets.
//!
//! Nothing here allocates, as it runs between `vfork` and `exec`.

use elf::abi;
use elf::dynamic::DynamicTable;
use elf::endian::NativeEndian;
use elf::file::{self, Class, FileHeader};
use elf::section::SectionHeaderTable;
use elf::segment::SegmentTable;
use rustix::fs::{self, Access, FileType, Mode, OFlags};
use std::ffi::CStr;
use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd};

pub const PATH_MAX: usize = libc::PATH_MAX as usize;
/// The C library's, for when `PATH` is not set.
const DEFAULT_PATH: &[u8] = b"/bin:/usr/bin";
/// `BINPRM_BUF_SIZE`: what the kernel reads of a `#!` line.
const HEAD_BYTES: usize = 256;
/// How many scripts the kernel lets lead to a program.
const MAX_SCRIPTS: usize = 5;
/// As much as is read of each table of an ELF file.
const TABLE_BYTES: usize = 2048;
/// Stripping a Go program leaves this section.
const GO_SECTION: &[u8] = b".go.buildinfo\0";

/// The kind of program whose system calls the supervisor knows.
pub const MACHINE: u16 = if cfg!(target_arch = "x86_64") {
    abi::EM_X86_64
} else if cfg!(target_arch = "aarch64") {
    abi::EM_AARCH64
} else if cfg!(target_arch = "riscv64") {
    abi::EM_RISCV
} else {
    abi::EM_NONE
};

/// The mode of a file that we may execute.
fn executable(path: &CStr) -> Option<Mode> {
    let mode = fs::stat(path).ok()?.st_mode;
    let runs = FileType::from_raw_mode(mode).is_file() && fs::access(path, Access::EXEC_OK).is_ok();
    runs.then(|| Mode::from_raw_mode(mode))
}

fn join<'a>(directory: &[u8], name: &CStr, room: &'a mut [u8]) -> Option<&'a CStr> {
    let slash: &[u8] = if directory.is_empty() { b"" } else { b"/" };
    let mut rest = &mut *room;
    for part in [directory, slash, name.to_bytes_with_nul()] {
        rest.write_all(part).ok()?;
    }
    CStr::from_bytes_until_nul(room).ok()
}

/// The file that `execvp` would run, given the value of `PATH`.
pub fn search<'a>(name: &'a CStr, path: Option<&[u8]>, room: &'a mut [u8]) -> Option<&'a CStr> {
    if name.to_bytes().contains(&b'/') {
        return Some(name);
    }
    let mut directories = path.unwrap_or(DEFAULT_PATH).split(|&byte| byte == b':');
    let found = directories.find(|it| join(it, name, room).and_then(executable).is_some())?;
    join(found, name, room)
}

fn read<'a>(file: BorrowedFd<'_>, offset: u64, size: u64, room: &'a mut [u8]) -> Option<&'a [u8]> {
    let size = size.min(room.len() as u64) as usize;
    let filled = rustix::io::pread(file, &mut room[..size], offset).ok()?;
    Some(&room[..filled])
}

/// A 64-bit ELF file for this machine.
struct Elf<'a> {
    file: BorrowedFd<'a>,
    header: FileHeader<NativeEndian>,
}

impl<'a> Elf<'a> {
    fn new(file: BorrowedFd<'a>, head: &[u8]) -> Option<Self> {
        let (ident, tail) = head.split_at_checked(abi::EI_NIDENT)?;
        let header = FileHeader::parse_tail(file::parse_ident(ident).ok()?, tail).ok()?;
        (header.class == Class::ELF64 && header.e_machine == MACHINE)
            .then_some(Self { file, header })
    }

    fn is_static(&self) -> Option<bool> {
        let (header, room) = (&self.header, &mut [0; TABLE_BYTES]);
        let size = u64::from(header.e_phnum) * u64::from(header.e_phentsize);
        let table = read(self.file, header.e_phoff, size, room)?;
        let segments = SegmentTable::new(header.endianness, header.class, table);
        let segment = |kind| segments.iter().find(|it| it.p_type == kind);
        if table.len() as u64 != size || segment(abi::PT_INTERP).is_some() {
            return Some(false);
        }
        if header.e_type == abi::ET_EXEC {
            return Some(true);
        }
        // A static PIE, or else the dynamic loader itself, which does preload.
        let dynamic = segment(abi::PT_DYNAMIC)?;
        let table = read(self.file, dynamic.p_offset, dynamic.p_filesz, room)?;
        let entries = DynamicTable::new(header.endianness, header.class, table);
        let flags = entries.iter().find(|it| it.d_tag == abi::DT_FLAGS_1)?;
        Some(flags.d_val() & abi::DF_1_PIE as u64 != 0)
    }

    fn is_go(&self) -> Option<bool> {
        let (header, room) = (&self.header, &mut [0; TABLE_BYTES]);
        let size = u64::from(header.e_shentsize);
        let offset = header
            .e_shoff
            .checked_add(size * u64::from(header.e_shstrndx))?;
        let entry = read(self.file, offset, size, room)?;
        let names = SectionHeaderTable::new(header.endianness, header.class, entry);
        let names = names.get(0).ok()?;
        let names = read(self.file, names.sh_offset, names.sh_size, room)?;
        Some(names.windows(GO_SECTION.len()).any(|it| it == GO_SECTION))
    }
}

/// A program that makes its system calls without the shared C library: a static one, or Go.
#[derive(Debug, PartialEq)]
pub struct Bypass {
    /// Whether its file has set-ID bits or capabilities, which `no_new_privs` would void.
    pub privileged: bool,
}

fn inspect(path: &CStr, scripts_left: usize) -> Option<Bypass> {
    let mode = executable(path)?;
    let file = fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).ok()?;
    let mut room = [0; HEAD_BYTES + 1];
    let head = read(file.as_fd(), 0, HEAD_BYTES as u64, &mut room)?;
    if let Some(line) = head.strip_prefix(b"#!") {
        let start = 2 + line.iter().position(|byte| !b" \t".contains(byte))?;
        let length = room[start..]
            .iter()
            .position(|it| b" \t\n\0".contains(it))?;
        room[start + length] = 0;
        let interpreter = CStr::from_bytes_until_nul(&room[start..]).ok()?;
        return inspect(interpreter, scripts_left.checked_sub(1)?);
    }
    let elf = Elf::new(file.as_fd(), head)?;
    let bypasses = elf.is_static() == Some(true) || elf.is_go() == Some(true);
    bypasses.then(|| Bypass {
        privileged: mode.intersects(Mode::SUID | Mode::SGID)
            || fs::fgetxattr(&file, c"security.capability", &mut [0u8; 0]).is_ok(),
    })
}

/// A script counts as its interpreter. `None` also for what cannot be read or executed.
pub fn bypass(path: &CStr) -> Option<Bypass> {
    inspect(path, MAX_SCRIPTS)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::ffi::CString;
    use std::fs::{self, Permissions};
    use std::os::unix::fs::PermissionsExt;
    use std::process::{self, Command};

    const ORDINARY: Option<Bypass> = Some(Bypass { privileged: false });

    struct Folder(String);

    impl Folder {
        fn new(name: &str) -> Self {
            let path = std::env::temp_dir().join(format!("sdp-run-{name}-{}", process::id()));
            fs::create_dir(&path).unwrap();
            Self(path.to_str().unwrap().into())
        }

        fn write(&self, name: &str, mode: u32, content: impl AsRef<[u8]>) -> CString {
            let path = format!("{}/{name}", self.0);
            fs::write(&path, content).unwrap();
            fs::set_permissions(&path, Permissions::from_mode(mode)).unwrap();
            CString::new(path).unwrap()
        }

        fn compile(&self, flags: &str, source: &str) -> Vec<u8> {
            self.write("a.c", 0o644, format!("{source} void _start(void) {{}}"));
            let mut cc = Command::new("cc");
            cc.current_dir(&self.0).args(["-nostdlib", "a.c"]);
            assert!(cc.args(flags.split(' ')).status().unwrap().success());
            fs::read(format!("{}/a.out", self.0)).unwrap()
        }
    }

    impl Drop for Folder {
        fn drop(&mut self) {
            let _ = fs::remove_dir_all(&self.0);
        }
    }

    #[test]
    fn static_and_go_programs_bypass_the_library() {
        let folder = Folder::new("kinds");
        let go = r#"__attribute__((section(".go.buildinfo"))) char info = 1;"#;
        for (flags, source, expected) in [
            ("-static", "", ORDINARY),
            ("-static-pie", "", ORDINARY),
            ("-pie -s", go, ORDINARY),
            ("-pie", "", None),
            ("-shared", "", None),
        ] {
            let path = folder.write("program", 0o755, folder.compile(flags, source));
            assert_eq!(bypass(&path), expected, "{flags} {source}");
        }
    }

    #[test]
    fn modes_scripts_and_damage_count() {
        let folder = Folder::new("modes");
        let program = folder.compile("-static", "");
        let judge = |mode, content: &[u8]| bypass(&folder.write("file", mode, content));
        assert_eq!(judge(0o4755, &program), Some(Bypass { privileged: true }));
        assert_eq!(judge(0o644, &program), None);
        for length in 0..100 {
            assert_eq!(judge(0o755, &program[..length]), None, "{length}");
        }
        folder.write("static", 0o755, &program);
        let script = |line: &str| judge(0o755, line.replace('~', &folder.0).as_bytes());
        assert_eq!(script("#! ~/static -x\n"), ORDINARY);
        assert_eq!(script("#!~/static"), ORDINARY);
        for line in ["#!~/file\n", "#!~\n", "#!", "#!\n~/static", "~/static"] {
            assert_eq!(script(line), None, "{line}");
        }
    }

    #[test]
    fn the_search_skips_what_cannot_run() {
        let (first, second) = (Folder::new("first"), Folder::new("second"));
        first.write("tool", 0o644, "");
        let expected = second.write("tool", 0o755, "");
        let path = format!("/{}:{}:{}", "x".repeat(PATH_MAX), first.0, second.0);
        let find =
            |name| search(name, Some(path.as_bytes()), &mut [0; PATH_MAX]).map(CString::from);
        assert_eq!(find(c"tool"), Some(expected));
        assert_eq!(find(c"./tool").as_deref(), Some(c"./tool"));
        assert_eq!(find(c"other"), None);
    }
}
