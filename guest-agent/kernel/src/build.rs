//! Builds the kernel: one process at a time, and visible only once it is whole.

use std::{
    env,
    fs::{self, File, TryLockError},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
};

use crate::{
    Architecture, Error, config, patches,
    source::{self, Version},
    tools,
};

pub const KERNEL: &str = "vmlinux";
const TAIL_LINES: usize = 15;

/// What a build does next.
#[derive(Clone, Copy, Debug)]
pub enum Step<'a> {
    /// Another process is building the same kernel.
    Wait,
    /// This tarball is being unpacked.
    Unpack(&'a Path),
    /// The compiler runs, and writes to this log.
    Compile(&'a Path),
}

pub fn in_folder(
    folder: &Path,
    architecture: Architecture,
    named: Option<&Path>,
    mut report: impl FnMut(Step<'_>),
) -> Result<PathBuf, Error> {
    let kernel = folder.join(KERNEL);
    let is_done = || named.is_none() && kernel.is_file();
    if is_done() {
        return Ok(kernel);
    }
    fs::create_dir_all(folder).map_err(Error::at(folder))?;
    let _lock = lock(&folder.join("lock"), || report(Step::Wait))?;
    if is_done() {
        return Ok(kernel);
    }

    let tarball = named.map(Path::to_owned).or_else(|| source::newest_in(Path::new("/usr/src")));
    let tarball = tarball.ok_or(Error::NoSource)?;
    let missing = tools::missing_for(&tarball);
    if !missing.is_empty() {
        return Err(Error::MissingPackages(missing));
    }

    let tree = Tree::empty_in(folder, architecture)?;
    report(Step::Unpack(&tarball));
    tree.patch(tree.unpack(&tarball)?)?;
    tree.configure()?;
    report(Step::Compile(&tree.log));
    let built = tree.compile()?;
    File::open(&built).and_then(|file| file.sync_all()).map_err(Error::at(&built))?;
    fs::rename(&built, &kernel).map_err(Error::at(&kernel))?;
    Ok(kernel)
}

fn lock(path: &Path, on_wait: impl FnOnce()) -> Result<File, Error> {
    let file = File::create(path).map_err(Error::at(path))?;
    match file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => {
            on_wait();
            file.lock().map_err(Error::at(path))?;
        }
        Err(TryLockError::Error(error)) => return Err(Error::at(path)(error)),
    }
    Ok(file)
}

/// A source tree of over a gigabyte, removed when the build ends.
struct Tree {
    root: PathBuf,
    log: PathBuf,
    architecture: Architecture,
}

impl Tree {
    /// The name is fixed so that a build clears what a killed one left.
    fn empty_in(folder: &Path, architecture: Architecture) -> Result<Self, Error> {
        let tree =
            Self { root: folder.join("source"), log: folder.join("build.log"), architecture };
        if tree.root.exists() {
            fs::remove_dir_all(&tree.root).map_err(Error::at(&tree.root))?;
        }
        fs::create_dir(&tree.root).map_err(Error::at(&tree.root))?;
        Ok(tree)
    }

    fn unpack(&self, tarball: &Path) -> Result<Version, Error> {
        let absolute = tarball.canonicalize().map_err(Error::at(tarball))?;
        self.run(
            Command::new("tar")
                .args(["--strip-components=1", "--no-same-owner", "-xf"])
                .arg(absolute),
        )?;
        let makefile = fs::read_to_string(self.root.join("Makefile")).ok();
        match makefile.as_deref().and_then(Version::of_makefile) {
            None => Err(Error::NotLinux(tarball.to_owned())),
            Some(version) if version < source::OLDEST => Err(Error::TooOld(version.to_string())),
            Some(version) => Ok(version),
        }
    }

    fn patch(&self, version: Version) -> Result<(), Error> {
        for patch in patches::of(self.architecture).filter(|it| it.releases.contains(&version)) {
            let (name, file) = (patch.name, self.root.join(patch.name));
            fs::write(&file, patch.text).map_err(Error::at(&file))?;
            let flags = ["--force", "--fuzz=0", "--strip=1", "--input", name];
            self.run(Command::new("patch").args(flags)).map_err(|error| Error::Patch {
                name,
                version: version.to_string(),
                source: error.into(),
            })?;
        }
        Ok(())
    }

    fn configure(&self) -> Result<(), Error> {
        let (wanted, resolved) = (self.root.join("lamina.config"), self.root.join(".config"));
        let settings = config::settings(self.architecture).join("\n") + "\n";
        fs::write(&wanted, settings).map_err(Error::at(&wanted))?;
        self.make(&["allnoconfig", "KCONFIG_ALLCONFIG=lamina.config"])?;
        let resolved = fs::read_to_string(&resolved).map_err(Error::at(&resolved))?;
        let lost = config::lost_in(&resolved, self.architecture);
        if lost.is_empty() { Ok(()) } else { Err(Error::SettingsLost(lost)) }
    }

    fn compile(&self) -> Result<PathBuf, Error> {
        let jobs = thread::available_parallelism().map_or(1, usize::from);
        let (target, image) = self.architecture.image();
        // Guests can read who built their kernel, and where.
        let [user, host] = ["KBUILD_BUILD_USER=lamina", "KBUILD_BUILD_HOST=lamina"];
        self.make(&[&format!("-j{jobs}"), target, user, host]).map(|()| self.root.join(image))
    }

    fn make(&self, arguments: &[&str]) -> Result<(), Error> {
        self.run(Command::new("make").args(self.architecture.make_variables()).args(arguments))
    }

    fn run(&self, command: &mut Command) -> Result<(), Error> {
        let log = File::create(&self.log).map_err(Error::at(&self.log))?;
        // Kbuild obeys many variables, and an outer make passes its own down.
        command
            .env_clear()
            .envs(env::var_os("PATH").map(|path| ("PATH", path)))
            .current_dir(&self.root);
        command
            .stdin(Stdio::null())
            .stdout(log.try_clone().map_err(Error::at(&self.log))?)
            .stderr(log);
        if command.status().map_err(Error::at(Path::new(command.get_program())))?.success() {
            return Ok(());
        }
        let output = fs::read(&self.log).map_err(Error::at(&self.log))?;
        let output = String::from_utf8_lossy(&output);
        let lines: Vec<_> = output.lines().collect();
        let words = [command.get_program()].into_iter().chain(command.get_args());
        Err(Error::Failed {
            command: words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" "),
            log: self.log.clone(),
            tail: lines[lines.len().saturating_sub(TAIL_LINES)..].join("\n"),
        })
    }
}

impl Drop for Tree {
    fn drop(&mut self) {
        // Whatever stays is removed by the next build.
        let _ = fs::remove_dir_all(&self.root);
    }
}
