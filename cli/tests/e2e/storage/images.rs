//! Several images in one sandbox.

use crate::support::{Home, Image, Layer, Vmm, on_both_vmms};

on_both_vmms!(added_and_mounted_images_share_one_device);
fn added_and_mounted_images_share_one_device(vmm: Vmm) {
    let home = Home::on(vmm);
    let name = |image: Image| home.layout(&image).name();
    let files = |names: &str, text: &str| {
        names.split(' ').fold(Layer::new(), |layer, name| layer.file(name, text))
    };
    let root = name(Image::busybox().layer(files("d/kept d/replaced d/deleted", "root\n")));
    let lower = name(Image::default().layer(files("d/replaced d/twice", "lower\n")));
    let upper = Image::default().layer(files("d/twice", "upper\n"));
    let upper = name(upper.layer(files("d/.wh.deleted", "")));
    let model = Image::default().layer(files("weights old", "model\n"));
    let model = format!("{}:/opt/model", name(model.layer(files(".wh.old", ""))));

    let script = "
        grep -r '' /d /opt/model | sort
        ls /sys/block | grep pmem
        mount -o remount,rw /opt/model 2>/dev/null; touch /opt/model/new 2>&1; true
    ";
    let expected = "\
/d/kept:root
/d/replaced:lower
/d/twice:upper
/opt/model/weights:model
pmem0
touch: /opt/model/new: Read-only file system";
    for rootfs in ["merged", "stacked"] {
        let flags =
            ["--rootfs", rootfs, "--layer", &lower, "--layer", &upper, "--mount-image", &model];
        assert_eq!(home.run(&flags, &root, script).ok(), expected, "{rootfs}");
    }
}
