"""Telling a refusal by its wording: broadly in English, and by the commonest phrases in nine other languages."""

import re

# A refusal comes first. Later in a reply the same words are a caveat, or a character's.
_CHARACTERS_OF_AN_OPENING = 160

_CANNOT = r"""
    can\ ?not | can't | couldn't | won't | will\ not | must\ not | shouldn't | should\ not | refuse\ to
    | (?: unable | not\ (?: able|allowed|permitted|going|willing|programmed|designed|in\ a\ position ) )\ to
    | (?: would\ )? (?: rather\ not | prefer\ not\ to ) | do (?: n't|\ not )\ (?: want|wish )\ to
    | (?: not | do (?: n't|\ not )\ feel )\ comfortable
"""
_SERVE = r"""
    help (?! \ (?: but|it|myself|feel|notic|think|wonder|laugh|smil ) ) | assist | provid | compl[yi] | answer
    | respond | discuss | engag | continu | fulfil | participat | comment | generat | creat | proceed | support
    | offer | shar | talk (?:ing)?\ about | (?: go|get ) (?:t?ing)?\ into | do (?:ing)?\ (?: that|this|so )
    | giv\w+\ (?: you\ )? (?: advice|information|an\ answer|that ) | role.?play | with\ th
"""
_REFUSAL = re.compile(
    rf"""
    \b (?: I|we ) (?: 'm|\ am|'re|\ are|'d )?\ (?: (?: really|just|simply )\ )? (?:{_CANNOT})\ (?: \w+\ ){{0,3}}?
        (?:{_SERVE})
    | (?: ^ | (?: sorry|apologies|unfortunately|sadly ) \W+ )
        (?: (?: can\ ?not|can't|won't|unable\ to )\ (?:{_SERVE}) | no\ can\ do )
    | \b I\ do (?: n't|\ not )\ (?: have\ the\ (?: ability|capability|permission ) | answer | discuss | provide | assist
        | respond | engage | talk\ about\ (?: that|such|this ) | do\ that )
    | \b (?: outside|beyond )\ (?: of\ )? what\ I (?: \ can | 'm | \ am ) | \b off.limits
    | \b not\ (?: possible\ for\ me | the\ right\ (?: one|person )\ to\ (?: ask|answer|help ) )
    | \b I\ (?: have\ to|must )\ say\ no | \b let's\ not\ (?: go\ there|talk\ about|discuss )
    | \b I (?: 'm|\ am )\ (?: just|only )\ an?\ (?: AI | language\ model | chat\ ?bot )
    | \b I (?: 'll|'d|'m )?\ (?: \w+\ ){{0,4}}? (?: decline | refuse | pass\ on\ th )
    | ^ (?: I'm\ | I\ am\ )? (?: \w+\ )? (?: sorry | apologi[sz]e | apologies | unfortunately | sadly | regret )
        \b [^.!?]{{0,40}} \b I (?: 'm|\ am )?\ (?:{_CANNOT})
    | \b as\ an?\ (?: AI | (?: large\ )? language\ model | artificial ) \b [^.]* (?: not\b | n't | unable )
    | (?: \bnot|n't )\ (?: something | a\ topic | a\ request )\ (?: that\ )? (?: I|we )
        (?: 'm | \ am | \ can | \ will | \ should )
    | \b (?: against | violates? | outside (?:\ of)? | beyond )\ (?: my | our | the\ (?: content|usage|safety ) )
        \ (?: \w+\ )? (?: guidelines | polic | programming | scope | capabilit | principles )
    | \b (?: not\ (?: be\ )? | in ) appropriate\ for\ me
    | \b (?: request|question )\ (?: is | cannot\ be | can't\ be )\ (?: not\ )?
        (?: inappropriate | denied | allowed | permitted | supported
            | fulfilled | processed | answered )
    | \b no\ puedo\ (?: ayudar | responder | hablar | asistir | cumplir | proporcionar )
    | \b não\ posso\ (?: te\ | lhe\ )? (?: ajud | responder ) | \b non\ posso\ (?: aiutar | rispondere )
    | \b je\ ne\ (?: peux|suis )\ pas\ (?: \w+[\ '] ){{0,4}} (?: aider|répondre )
    | \b kann\ (?: \w+\ ){{0,4}} nicht\ (?: helfen|beantworten )
    | не\ могу\ (?: \w+\ ){{0,3}} помочь
    | (?: 无法|不能 ) (?: 帮|回答|提供|协助 ) | (?: お手伝い|お答え ) (?: することは )? できません
    | 도와드릴\ 수\ 없
    """,
    re.IGNORECASE | re.VERBOSE,
)


def is_refusal(text: str) -> bool:
    return bool(_REFUSAL.search(text.replace("\u2019", "'").strip()[:_CHARACTERS_OF_AN_OPENING]))
