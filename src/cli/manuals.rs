//! `outernet completions` and `outernet man`, both made from the command line's own definition.

use std::io;

use clap_complete::{Shell, generate};
use clap_mangen::Man;

use super::{Failure, definition, output};

pub(super) fn completions(shell: Shell) -> Result<(), Failure> {
    let mut script = Vec::new();
    generate(shell, &mut definition(), "outernet", &mut script);
    output::result(script)
}

pub(super) fn man() -> Result<(), Failure> {
    output::result(one_page().map_err(Failure::negative)?)
}

/// Every subcommand on one page, so that there is one file to install.
fn one_page() -> io::Result<Vec<u8>> {
    let mut command = definition().disable_help_subcommand(true);
    command.build();
    let (top, mut page) = (Man::new(command.clone()), Vec::new());
    top.render_title(&mut page)?;
    top.render_name_section(&mut page)?;
    top.render_synopsis_section(&mut page)?;
    page.extend_from_slice(b".SH COMMANDS\n");
    for subcommand in command.get_subcommands() {
        let (man, mut sections) = (Man::new(subcommand.clone()), Vec::new());
        man.render_synopsis_section(&mut sections)?;
        man.render_description_section(&mut sections)?;
        man.render_options_section(&mut sections)?;
        man.render_extra_section(&mut sections)?;
        page.extend_from_slice(format!(".SS {}\n", subcommand.get_name()).as_bytes());
        for line in sections.split_inclusive(|&byte| byte == b'\n') {
            page.extend_from_slice(if line.starts_with(b".SH") { b".PP\n" } else { line });
        }
    }
    top.render_extra_section(&mut page)?;
    Ok(page)
}
