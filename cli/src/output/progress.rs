//! Progress on standard error: bars on a terminal, and elsewhere a line for each layer worked on.

use std::{cell::RefCell, collections::HashMap, time::Duration};

use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use lamina_proto::v1::{
    Image, ImageEvent, LayerProgress, image_event::Event, layer_progress::Phase,
};

use super::{escape, notice, words};

const BAR: &str =
    "{prefix:23} [{bar:24}] {binary_bytes:>10} / {binary_total_bytes:10} {binary_bytes_per_sec}";

/// Dropping it clears the bars.
#[derive(Default)]
pub struct Progress {
    display: MultiProgress,
    bars: RefCell<HashMap<(Phase, String), ProgressBar>>,
}

impl Progress {
    /// Shows an event, and hands back the image if that is what it holds.
    pub fn show(&self, event: ImageEvent) -> Option<Image> {
        match event.event? {
            Event::Progress(layer) => self.layer(&layer),
            Event::Warning(warning) => self.warn(&warning),
            Event::Image(image) => return Some(image),
        }
        None
    }

    pub fn warn(&self, warning: &str) {
        self.display.suspend(|| notice(&format!("warning: {warning}")));
    }

    pub fn layer(&self, layer: &LayerProgress) {
        let (doing, done) = match layer.phase() {
            Phase::Convert => ("converting", "converted"),
            Phase::Fetch => ("fetching", "fetched"),
            Phase::Push => ("pushing", "pushed"),
            Phase::Unspecified => return,
        };
        let (key, name) = ((layer.phase(), layer.digest.clone()), words::short(&layer.digest));
        let mut bars = self.bars.borrow_mut();
        if layer.finished {
            if let Some(bar) = bars.remove(&key) {
                self.display.remove(&bar);
            }
            if !layer.reused && self.display.is_hidden() {
                notice(&format!(
                    "{done} {name} ({})",
                    words::size(layer.done_bytes.max(layer.total_bytes))
                ));
            }
            return;
        }
        let bar =
            bars.entry(key).or_insert_with(|| self.add(BAR, escape(&format!("{doing} {name}"))));
        bar.set_length(layer.total_bytes.max(layer.done_bytes));
        bar.set_position(layer.done_bytes);
    }

    /// Shows that work of unknown length goes on, until the result is dropped.
    pub fn spinner(&self, doing: &str) -> ProgressBar {
        let spinner = self.add("{prefix} {spinner} {elapsed}", escape(doing));
        spinner.enable_steady_tick(Duration::from_millis(100));
        spinner
    }

    fn add(&self, template: &str, prefix: String) -> ProgressBar {
        let style = ProgressStyle::with_template(template)
            .expect("the templates are constants")
            .progress_chars("=> ");
        let bar = ProgressBar::hidden()
            .with_style(style)
            .with_prefix(prefix)
            .with_finish(ProgressFinish::AndClear);
        self.display.add(bar)
    }
}
