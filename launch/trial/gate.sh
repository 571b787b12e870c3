# The shell's side of a trial's gate, for bash 4.2 or newer. rewrite.py makes a script call these
# functions. Builtins are handled here, and the gate's process (gate.py) decides about programs.
# The script may have set -e, -u, -a, -C or IFS, and may define functions named like builtins.
# `|| builtin return` leaves a failure to the script's own command, where set -e then applies.
# Descriptor 198 is the run's log, for verl. The script's own output goes to the pipe `output`.

__rv_folder=${BASH_SOURCE[0]%/*}
__rv_site=0 __rv_naps=0 __rv_patience=130  # rounds; a loop over 128 nodes may sleep in each
declare -A __rv_aliases __rv_rounds

# KIND WORDS...: send a request with the folder and the environment, and run the answer.
__rv_ask() {
    local __rv_pipe=$__rv_folder/asks/$BASHPID
    builtin command -p mkfifo "$__rv_pipe" 2>/dev/null || builtin exit 125
    {
        builtin pwd -P || builtin true
        builtin printf '\0%s' "$__rv_site" "$#" "$@" ''
        builtin command -p env -0
    } >|"$__rv_pipe.words"
    builtin echo "${__rv_pipe##*/}" >>"$__rv_folder/requests"
    eval "$(<"$__rv_pipe")" || builtin return
}

# SITE WORDS...: put what is to run into __rv_words. It keeps $? for a function that reads it.
__rv_gate() {
    local __rv_status=$? __rv_lead=
    __rv_site=$1
    builtin shift
    __rv_words=("$@")
    if (($# == 0)); then builtin return $__rv_status; fi
    if [[ $1 && ${__rv_aliases[$1]+set} && $1 != "${__rv_alias-}" ]] && builtin shopt -q expand_aliases; then
        __rv_words=(__rv_use_alias "$@")
        builtin return $__rv_status
    fi
    if builtin declare -F -- "$1" >/dev/null; then builtin return $__rv_status; fi
    while [[ ($1 == command || $1 == builtin) && $# -gt 1 && $2 != -*[vV]* ]]; do
        __rv_lead=builtin
        builtin shift
        while [[ $# -gt 1 && ($1 == -p || $1 == --) ]]; do builtin shift; done
    done
    case $1 in
    : | bind | break | caller | command | compgen | complete | compopt | continue | declare | dirs | \
        disown | echo | exit | export | false | getopts | hash | jobs | let | local | mapfile | popd | \
        printf | pwd | read | readarray | readonly | return | shift | shopt | times | true | type | \
        typeset | ulimit | umask | unset)
        __rv_words=("$@") ;;
    '[' | test | cd | pushd)
        __rv_words=("$@")
        if [[ -e $__rv_folder/has-copies ]]; then __rv_ask paths "$@"; fi ;;
    set) __rv_set "$@" ;;
    source | .) __rv_source "$@" ;;
    eval | trap) __rv_ask "$@" ;;
    exec)
        __rv_lead= __rv_words=(__rv_exec "${@:2}")
        if (($# == 1)); then __rv_words=(exec); fi ;;
    alias | unalias | kill | wait) __rv_lead= __rv_words=("__rv_$1" "${@:2}") ;;
    *) __rv_lead= __rv_words=(__rv_program "$@") ;;
    esac
    if [[ $__rv_lead ]]; then __rv_words=(builtin "${__rv_words[@]}"); fi
    builtin return $__rv_status
}

__rv_at_once() {
    __rv_gate "$@" && builtin true
    ${__rv_words[@]+"${__rv_words[@]}"}
}

# Tell the gate where the output goes, since the script may need what a skipped program prints.
__rv_program() {
    local __rv_output=used
    if [[ /dev/fd/1 -ef $__rv_folder/output || /dev/fd/1 -ef /dev/null ]]; then __rv_output=shown; fi
    if [[ -f /dev/fd/1 ]]; then __rv_output=saved; fi
    __rv_ask program $__rv_output "$@" || builtin return
}

__rv_exec() {
    while [[ ${1-} == -* ]]; do
        if [[ $1 == -a ]]; then builtin shift; fi
        builtin shift
    done
    __rv_program "$@" && builtin true
    builtin exit
}

# Turn -x and -v into -h, which is on anyway: a trace would show the gate, and the script's secrets.
__rv_set() {
    __rv_words=("$1")
    while builtin shift && [[ ${1-} == [-+][!-]* ]]; do
        if [[ $1 == -* ]]; then __rv_words+=("${1//[xv]/h}"); else __rv_words+=("$1"); fi
        if [[ $1 == *o* && $# -gt 1 ]]; then
            if [[ $1 == -* && ($2 == xtrace || $2 == verbose) ]]; then
                __rv_words+=(hashall)
            else
                __rv_words+=("$2")
            fi
            builtin shift
        fi
    done
    __rv_words+=("$@")
}

__rv_source() {
    local __rv_builtin=$1 __rv_path __rv_copy
    builtin shift
    if [[ ${1-} == -- ]]; then builtin shift; fi
    __rv_load "${1-}"
    __rv_words=("$__rv_builtin" "$__rv_copy" "${@:2}")
}

# NAME: set __rv_copy to the rewritten script. If it is missing, bash fails on it as usual.
__rv_load() {
    __rv_path=$1
    __rv_path=$(__rv_file '<')
    if [[ $__rv_path != */* && ! -f $__rv_path ]]; then
        local IFS=: __rv_place
        for __rv_place in ${PATH-}; do
            if [[ -f $__rv_place/$1 ]]; then __rv_path=$__rv_place/$1 && builtin break; fi
        done
    fi
    if [[ -r $__rv_path && ! -d $__rv_path ]]; then
        __rv_ask script "$1" "$(<"$__rv_path")"
    else
        __rv_copy=$__rv_folder/missing/$1
        __rv_ask missing "$1"
    fi
}

# OPERATOR: print the file that a redirection to $__rv_path uses.
__rv_file() {
    if [[ $1 == '<' && ! -e $__rv_folder/has-copies ]]; then
        builtin printf %s "$__rv_path"
    else
        __rv_ask file "$1" "$__rv_path"
    fi
}

# LOOP: fail after many rounds with a skipped sleep, as the loop waits for what will never come.
__rv_round() {
    if [[ ${__rv_rounds[$1 naps]-0} != "$__rv_naps" ]]; then
        __rv_rounds[$1 naps]=$__rv_naps
        __rv_rounds[$1]=$((${__rv_rounds[$1]-0} + 1))
    fi
    ((${__rv_rounds[$1]-0} <= __rv_patience))
}

__rv_kill() {
    if [[ ${1-} == -[0l] ]]; then builtin kill "$@"; else __rv_program kill "$@"; fi
}

__rv_wait() { __rv_ask wait "$@" || builtin return; }

# Keep aliases in a table of our own, since a real alias would expand past the gate.
__rv_alias() {
    local __rv_each
    for __rv_each; do
        if [[ $__rv_each == ?*=* ]]; then __rv_aliases[${__rv_each%%=*}]=${__rv_each#*=}; fi
    done
}

__rv_unalias() {
    local __rv_each
    for __rv_each; do builtin unset '__rv_aliases[$__rv_each]'; done
}

__rv_use_alias() {
    local __rv_alias=$1
    builtin shift
    __rv_ask eval "${__rv_aliases[$__rv_alias]}" '"$@"'
    "${__rv_words[@]}"
}
