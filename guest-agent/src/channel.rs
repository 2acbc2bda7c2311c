//! Finds the device that leads to the supervisor.

use std::{
    env,
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::Path,
};

use lamina_proto::channel::{GREETING, PORT_NAME};
use rustix::termios::{self, OptionalActions};

use crate::{
    error::{Context, Error, Result},
    sys::{if_present, wait_for},
};

/// Opens the channel that the kernel's command line names, and greets the supervisor.
pub fn open() -> Result<File> {
    let mut device = match env::var("LAMINA_CHANNEL").as_deref() {
        Ok("port") => {
            wait_for(open_port).doing(format_args!("open the virtio port {PORT_NAME}"))?
        }
        Ok("hvc0") => wait_for(|| open_device(Path::new("/dev/hvc0")))
            .and_then(make_raw)
            .doing("open /dev/hvc0")?,
        _ => {
            return Err(Error::invalid(
                "the kernel's command line must set LAMINA_CHANNEL to port or hvc0",
            ));
        }
    };
    // This blocks until the host's end is connected. Polling before then would report a hang-up.
    device.write_all(GREETING).doing("greet the supervisor")?;
    Ok(device)
}

fn open_port() -> io::Result<Option<File>> {
    for port in fs::read_dir("/sys/class/virtio-ports")? {
        let port = port?;
        if if_present(fs::read_to_string(port.path().join("name")))?
            .is_some_and(|name| name.trim_end() == PORT_NAME)
        {
            return open_device(&Path::new("/dev").join(port.file_name()));
        }
    }
    Ok(None)
}

fn open_device(path: &Path) -> io::Result<Option<File>> {
    if_present(File::options().read(true).write(true).custom_flags(libc::O_NOCTTY).open(path))
}

fn make_raw(terminal: File) -> io::Result<File> {
    let mut settings = termios::tcgetattr(&terminal)?;
    settings.make_raw();
    termios::tcsetattr(&terminal, OptionalActions::Now, &settings)?;
    Ok(terminal)
}
