//! Carves the packed device into EROFS mounts.

use std::{
    fs::{self, File},
    io,
    path::Path,
};

use lamina_proto::inner::v1::PackRange;
use rustix::mount::MountAttrFlags;

use super::mount::{FileSystem, Mount};
use crate::{
    error::{Context, Result},
    sys::{if_present, ioctl, wait_for},
};

const DEVICE: &str = "/dev/pmem0";

pub struct Pack {
    mapper: File,
    mounted: usize,
}

pub struct Image {
    pub mount: Mount,
    /// Where it is in the initramfs.
    pub path: String,
}

impl Pack {
    pub fn open() -> Result<Self> {
        wait_for(|| if_present(File::open(DEVICE)))
            .doing(format_args!("find the packed device {DEVICE}"))?;
        Ok(Self {
            mapper: File::open("/dev/mapper/control").doing("open the device mapper")?,
            mounted: 0,
        })
    }

    pub fn mount(&mut self, range: &PackRange) -> Result<Image> {
        let name = format!("image{}", self.mounted);
        self.mounted += 1;
        let minor = ioctl::map_linear(&self.mapper, &name, DEVICE, range.offset, range.size_bytes)
            .doing(format_args!(
                "map {} bytes at offset {} of the pack",
                range.size_bytes, range.offset
            ))?;
        let erofs = FileSystem::new("erofs", &format!("/dev/dm-{minor}"))?
            .flag("ro")?
            .with("dax", "always")?;
        let image = Image {
            mount: erofs.mount(MountAttrFlags::MOUNT_ATTR_RDONLY)?,
            path: format!("/{name}"),
        };
        image.mount.attach_new(Path::new(&image.path))?;
        Ok(image)
    }

    /// Where it cannot have DAX, EROFS mounts anyway and copies every page that is read.
    pub fn check_dax(self) -> Result<()> {
        let table = fs::read_to_string("/proc/self/mounts").doing("read the mount table")?;
        let with_dax = table
            .lines()
            .filter(|line| line.contains(" erofs ") && line.contains(",dax=always"))
            .count();
        if with_dax == self.mounted {
            return Ok(());
        }
        Err(io::Error::other("the guest's kernel turned it off")).doing("mount the image with DAX")
    }
}
