#include "grammar/schema/formats.h"

#include "grammar/regular/regex.h"

#define FOURTH "(0[48]|[2468][048]|[13579][26])" /* two digits that are a multiple of 4, and not 00 */
#define MONTH_AND_DAY "((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
#define DATE "(?!0000)(\\d{4}-" MONTH_AND_DAY "|(\\d\\d" FOURTH "|" FOURTH "00)-02-29)"
#define HOUR_AND_MINUTE "([01]\\d|2[0-3]):[0-5]\\d"
#define TIME HOUR_AND_MINUTE ":[0-5]\\d(\\.\\d{1,9})?(Z|[+-]" HOUR_AND_MINUTE ")"
#define COUNT "\\d{1,6}"
#define DAYS "(" COUNT "Y(" COUNT "M(" COUNT "D)?)?|" COUNT "M(" COUNT "D)?|" COUNT "D)"
#define HOURS "T(" COUNT "H(" COUNT "M(" COUNT "S)?)?|" COUNT "M(" COUNT "S)?|" COUNT "S)"
#define LABEL "[a-zA-Z\\d]+(-[a-zA-Z\\d]+)*"
#define EMAIL "[\\w%+'-]+(\\.[\\w%+'-]+)*@(" LABEL "\\.)+[a-zA-Z]{2,}"
#define OCTET "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"
#define IPV4 OCTET "(\\." OCTET "){3}"
#define GROUP "[\\da-fA-F]{1,4}"
/* Eight groups, or at most seven around the one "::". */
#define IPV6                                                                                                 \
    "(" GROUP ":){7}" GROUP "|(?!(:*[^:]+:+){7}[^:])(" GROUP "(:" GROUP ")*)?::(" GROUP "(:" GROUP ")*)?"
#define PATH_PART "([\\w.~!$&'()*+,;=:@/?-]|%[\\da-fA-F]{2})*"
#define PATH PATH_PART "(#" PATH_PART ")?"
#define HOST "((" LABEL "\\.)*(?=[a-zA-Z])" LABEL "|" IPV4 ")(:[1-5]?\\d{1,4})?"
#define URI "[a-z][a-z\\d+.-]*://" HOST "((?=[/?#])" PATH ")?|(mailto|urn|tel|data|file):" PATH
#define POINTER "(/([^/~]|~[01])*)*"

static const struct {
    const char *name, *pattern;
} FORMATS[] = {
    {"date", DATE},
    {"time", TIME},
    {"date-time", DATE "T" TIME},
    {"duration", "P(" DAYS "(" HOURS ")?|" HOURS "|" COUNT "W)"},
    {"email", EMAIL},
    {"idn-email", EMAIL},
    {"hostname", LABEL "(\\." LABEL ")*"},
    {"idn-hostname", LABEL "(\\." LABEL ")*"},
    {"ipv4", IPV4},
    {"ipv6", IPV6},
    {"uri", URI},
    {"iri", URI},
    {"uri-reference", URI "|(?!//|[^/?#]*:)" PATH},
    {"iri-reference", URI "|(?!//|[^/?#]*:)" PATH},
    {"uuid", "[\\da-fA-F]{8}(-[\\da-fA-F]{4}){3}-[\\da-fA-F]{12}"},
    {"uuid4", "[\\da-f]{8}-[\\da-f]{4}-4[\\da-f]{3}-[89ab][\\da-f]{3}-[\\da-f]{12}"}, /* pydantic's */
    {"json-pointer", POINTER},
    {"relative-json-pointer", "(0|[1-9]\\d*)(#|" POINTER ")"}};

term format_term(struct terms *terms, const char *name) {
    for (size_t i = 0; i < COUNT_OF(FORMATS); i++)
        if (strcmp(name, FORMATS[i].name) == 0)
            return regex_term(terms, view_of(FORMATS[i].pattern), REGEX_WHOLE);
    return TERM_ANYTHING;
}
